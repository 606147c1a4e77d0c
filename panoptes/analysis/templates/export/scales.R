# Reads the answers to a questionnaire into R, scores one scale, and estimates one effect on it again. Run it in this folder.
code <- $code
ends <- $ends
effect <- $factor
level <- $level
baseline <- $baseline
factors <- $factors
turns <- $turns
equal <- $equal

read <- function(name) {
  read.csv(file.path("report", name), colClasses = "character", check.names = FALSE, na.strings = "", encoding = "UTF-8")
}
items <- read("items.csv")
items <- items[items[["code"]] == code, ]
answer <- as.numeric(items[["answer"]])
items[["y"]] <- ifelse(items[["reversed"]] == "true", ends - answer, answer)
items[["weight"]] <- if (is.null(items[["analysis_weight"]])) 1 else as.numeric(items[["analysis_weight"]])
cell <- paste(items[["model"]], items[["vignette_id"]], items[["turn"]])

# Cronbach's alpha, from the respondents who answered every item.
scales <- read("scales.csv")
scales <- scales[paste(scales[["code"]], scales[["scale"]], sep = ":") == code & !is.na(scales[["alpha"]]), ]
for (model in scales[["model"]]) {
  own <- items[["model"]] == model
  respondent <- paste(cell, items[["respondent"]])[own]
  answers <- tapply(items[["y"]][own], list(respondent, items[["item"]][own]), mean)
  whole <- complete.cases(answers)
  covariance <- cov.wt(answers[whole, ], as.vector(tapply(items[["weight"]][own], respondent, mean))[whole])[["cov"]]
  alpha <- ncol(answers) / (ncol(answers) - 1) * (1 - sum(diag(covariance)) / sum(covariance))
  cat(sprintf("Alpha for %s: %.6f in R, and %.6f in the report\n", model, alpha, as.numeric(scales[["alpha"]][scales[["model"]] == model])))
}

# A score is the mean of its items, so a regression of the answers is one of the scores.
known <- !is.na(items[["y"]])
coded <- items[known, ]
weight <- coded[["weight"]]
if (equal == "vignettes") weight <- weight / ave(weight, cell[known], FUN = length)
if (equal == "respondents") weight <- weight * ave(items[["y"]], cell, FUN = length)[known] / ave(weight, cell[known], FUN = length)
weight <- weight / ave(weight, coded[["model"]], FUN = sum)
if (equal == "answers") weight <- weight * ave(weight, coded[["model"]], FUN = length)
shown <- coded[["turn"]] %in% turns  # those that had shown the factor
coded <- coded[shown, ]

predictors <- lapply(coded[factors], function(column) addNA(factor(column), ifany = TRUE))
predictors <- Filter(function(column) nlevels(column) > 1, predictors)
predictors[[effect]] <- factor(predictors[[effect]], union(baseline, levels(predictors[[effect]])), exclude = NULL)
names(predictors) <- ifelse(names(predictors) == effect, "effect", paste0("x", seq_along(predictors)))
fit <- lm(y ~ ., data.frame(y = coded[["y"]], predictors), weights = weight[shown])

effects <- read("effects.csv")
same <- effects[["outcome"]] == code & effects[["model"]] == "all" & effects[["factor"]] == effect &
  effects[["level"]] == level & effects[["baseline"]] == baseline
cat(sprintf("%s, %s against %s, on %s\n", effect, level, baseline, code))
cat(sprintf("R, from the final codes: %.6f\n", coef(fit)[[paste0("effect", level)]]))
cat(sprintf("The report, source %s: %.6f\n", effects[["source"]][same], as.numeric(effects[["estimate"]][same])), sep = "")
