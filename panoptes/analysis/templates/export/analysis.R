# Reads the answers into R, and estimates one effect again. Run it in this folder.
outcome <- $outcome
code <- $code
effect <- $factor
level <- $level
baseline <- $baseline
factors <- $factors
turns <- $turns
stopped <- $stopped
equal <- $equal
clustered <- $clustered

read <- function(name) {
  read.csv(file.path("report", name), colClasses = "character", check.names = FALSE, na.strings = "", encoding = "UTF-8")
}
tidy <- read("tidy.csv")
declared <- read("levels.csv")
for (name in unique(declared[["factor"]])) {
  tidy[[name]] <- factor(tidy[[name]], declared[["level"]][declared[["factor"]] == name])
}
if (outcome == "") stop("The data are in `tidy`. They hold no coded effect to estimate.")

tidy[["y"]] <- as.numeric(
  if (outcome %in% names(tidy)) tidy[[outcome]]
  else ifelse(is.na(tidy[[code]]), NA, paste0(code, "=", tidy[[code]]) == outcome)
)
# An answer that was cut off before it gave a value is unknown. A provider's refusal gives none, unless a person says otherwise.
tidy[["y"]][tidy[[code]] %in% "(cannot be coded)" & tidy[["stop_reason"]] == "max_tokens"] <- NA
is_asked <- ave(!is.na(tidy[["y"]]), paste(tidy[["family"]], tidy[["turn"]]), FUN = any)
by_person <- tidy[[paste0(code, ".source")]] %in% c("person", "adjudicator")
is_refused <- is_asked & tidy[["stop_reason"]] %in% c("refusal", "blocked") & !by_person
tidy[["y"]][is_refused] <- if (outcome == code) NA else outcome == paste0(code, "=(cannot be coded)")
if (stopped == "carried") {  # a conversation that stopped keeps its last code at later turns
  last <- tidy[!duplicated(tidy[c("model", "vignette_id", "epoch")], fromLast = TRUE), ]
  for (turn in levels(tidy[["turn"]])) {
    earlier <- last[as.integer(as.character(last[["turn"]])) < as.integer(turn), ]
    earlier[["turn"]][] <- turn
    tidy <- rbind(tidy, earlier)
  }
}
coded <- tidy[!is.na(tidy[["y"]]), ]

# Vignettes count equally, and so do models, however many answers each has, unless the study says otherwise.
weight <- 1 / ave(coded[["y"]], paste(coded[["model"]], coded[["vignette_id"]], coded[["turn"]]), FUN = length)
if (equal == "answers") weight[] <- 1
totals <- if (clustered != "") ave(weight, coded[["model"]], FUN = sum) else 1
if (!is.null(coded[["analysis_weight"]])) weight <- weight * as.numeric(coded[["analysis_weight"]])
weight <- totals * weight / ave(weight, coded[["model"]], FUN = sum)
shown <- coded[["turn"]] %in% turns  # those that had shown the factor
coded <- coded[shown, ]
weight <- weight[shown]

predictors <- lapply(coded[factors], function(column) addNA(droplevels(column), ifany = TRUE))
predictors <- Filter(function(column) nlevels(column) > 1, predictors)
predictors[[effect]] <- factor(predictors[[effect]], union(baseline, levels(predictors[[effect]])), exclude = NULL)
names(predictors) <- ifelse(names(predictors) == effect, "effect", paste0("x", seq_along(predictors)))
fit <- lm(y ~ ., data.frame(y = coded[["y"]], predictors), weights = weight)

effects <- read("effects.csv")
same <- effects[["outcome"]] == outcome & effects[["model"]] == "all" & effects[["factor"]] == effect &
  effects[["level"]] == level & effects[["baseline"]] == baseline
cat(sprintf("%s, %s against %s, on %s\n", effect, level, baseline, outcome))
cat(sprintf("R, from the final codes: %.6f\n", coef(fit)[[paste0("effect", level)]]))
cat(sprintf("The report, source %s: %.6f\n", effects[["source"]][same], as.numeric(effects[["estimate"]][same])), sep = "")
