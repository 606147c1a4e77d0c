# First, each model's mean gap from people's figures, which are in comparisons.csv.
local({
  read <- function(name) {
    read.csv(file.path("report", name), colClasses = "character", check.names = FALSE, na.strings = "", encoding = "UTF-8")
  }
  tidy <- read("tidy.csv")
  figures <- read("comparisons.csv")
  distances <- read("distances.csv")
  weights <- if (is.null(tidy[["analysis_weight"]])) rep(1, nrow(tidy)) else as.numeric(tidy[["analysis_weight"]])

  # A rate or a mean is computed again from the answers. An effect, a score or a choice is the report's.
  again <- function(row) {
    levels <- if (is.na(row[["cell"]])) character() else strsplit(row[["cell"]], "; ", fixed = TRUE)[[1]]
    factors <- sub("=.*", "", levels)
    given <- tidy[[row[["code"]]]]
    is_plain <- is.na(row[["baseline"]]) && !is.null(given) && !row[["code"]] %in% $choices
    if (!is_plain || !all(factors %in% names(tidy))) return(as.numeric(row[["estimate"]]))
    y <- if (row[["outcome"]] %in% names(tidy)) as.numeric(tidy[[row[["outcome"]]]]) else paste0(row[["code"]], "=", given) == row[["outcome"]]
    own <- tidy[["model"]] == row[["model"]] & !is.na(given) & !is.na(y)
    for (at in seq_along(levels)) own <- own & paste0(factors[at], "=", sub("^'([=+@-])", "\\1", tidy[[factors[at]]])) == levels[at]
    repeats <- if ($equal == "answers") 1 else ave(weights[own], paste(tidy[["vignette_id"]], tidy[["turn"]])[own], FUN = length)
    weighted.mean(y[own], weights[own] / repeats)
  }
  for (own in split(figures, paste(figures[["code"]], figures[["model"]]))) {
    ours <- vapply(seq_len(nrow(own)), function(at) again(own[at, ]), 0)
    same <- distances[["model"]] == own[["model"]][1] & distances[["code"]] == own[["code"]][1] &
      is.na(distances[["factor"]]) & distances[["measure"]] == "mean_absolute_gap"
    cat(sprintf(
      "Mean gap from people, %s on %s: %.6f in R, and %.6f in the report\n", own[["model"]][1], own[["code"]][1],
      mean(abs(ours - as.numeric(own[["people"]]))), as.numeric(distances[["estimate"]][same])
    ))
  }
})

