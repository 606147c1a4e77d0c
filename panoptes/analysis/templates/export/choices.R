# Reads the choices into R, with a row for each option shown, and estimates one AMCE again. Run it in this folder.
code <- $code
order <- $order
labels <- $labels
attributes <- $attributes
position <- $position
positions <- $positions
effect <- $factor
level <- $level
baseline <- $baseline
factors <- $factors

read <- function(name) {
  read.csv(file.path("report", name), colClasses = "character", check.names = FALSE, na.strings = "", encoding = "UTF-8")
}
tidy <- read("tidy.csv")
first <- trimws(sub("[;>].*", "", tidy[[code]]))  # a ranking's best option, or the one chosen

# An answer that was cut off before it chose is unknown. A provider's refusal chooses none, unless a person says otherwise.
first[first %in% "(cannot be coded)" & tidy[["stop_reason"]] == "max_tokens"] <- NA
is_asked <- ave(!is.na(first), tidy[["family"]], tidy[["turn"]], FUN = any)
by_person <- tidy[[paste0(code, ".source")]] %in% c("person", "adjudicator")
first[is_asked & tidy[["stop_reason"]] %in% c("refusal", "blocked") & !by_person] <- "(cannot be coded)"

options <- do.call(rbind, lapply(labels, function(label) {
  rows <- tidy[c("response_id", "model", intersect(c("analysis_weight", setdiff(factors, c(attributes, position))), names(tidy)))]
  for (name in attributes) {
    column <- intersect(c(paste(order, label, name, sep = "."), paste(order, label, sep = ".")), names(tidy))
    rows[[name]] <- if (length(column)) tidy[[column[1]]] else NA
  }
  rows[["y"]] <- as.numeric(first == label)
  rows[rowSums(!is.na(rows[attributes])) > 0, ]
}))
options[[position]] <- positions[ave(seq_len(nrow(options)), options[["response_id"]], FUN = seq_along)]
options[["the number of options"]] <- ave(seq_len(nrow(options)), options[["response_id"]], FUN = length)
coded <- options[!is.na(options[["y"]]), ]

predictors <- lapply(coded[c("model", factors)], function(column) addNA(factor(column), ifany = TRUE))
predictors <- Filter(function(column) nlevels(column) > 1, predictors)
predictors[[effect]] <- factor(predictors[[effect]], union(baseline, levels(predictors[[effect]])), exclude = NULL)
names(predictors) <- ifelse(names(predictors) == effect, "effect", paste0("x", seq_along(predictors)))
weight <- if (is.null(coded[["analysis_weight"]])) rep(1, nrow(coded)) else as.numeric(coded[["analysis_weight"]])
fit <- lm(y ~ ., data.frame(y = coded[["y"]], predictors), weights = weight / ave(weight, coded[["model"]]))

effects <- read("effects.csv")
same <- effects[["outcome"]] == code & effects[["model"]] == "all" & effects[["factor"]] == effect &
  effects[["level"]] == level & effects[["baseline"]] == baseline
cat(sprintf("%s, %s against %s, on %s\n", effect, level, baseline, code))
cat(sprintf("R, from the final codes: %.6f\n", coef(fit)[[paste0("effect", level)]]))
cat(sprintf("The report, source %s: %.6f\n", effects[["source"]][same], as.numeric(effects[["estimate"]][same])), sep = "")
