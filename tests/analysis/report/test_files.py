from datetime import UTC, datetime

import numpy as np
import pandas as pd

from panoptes.analysis.report import write_table
from panoptes.study.tables import write_csv

TEXTS = ["plain", "a,b", 'say "x"', "two\nlines", "cr\r", "=1+1", " -2", "-2.5", "中", "", None]


def test_a_table_written_by_column_has_the_bytes_of_one_written_by_row(tmp_path):
    random, size = np.random.default_rng(0), 450

    def drawn(values):
        return [values[index] for index in random.integers(len(values), size=size)]

    times = [datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 1, 1, 2, 3, 4, 50, tzinfo=UTC)]
    table = pd.DataFrame(
        {
            "=text": drawn(TEXTS),
            "mixed, types": pd.Series(drawn([*TEXTS, 1, True, 1.0, np.nan]), dtype=object),
            "float": drawn([0.1, 1e-7, 1e22, -3.0, np.nan, np.inf]),
            "count": pd.array(drawn([0, -1, None]), dtype="Int64"),
            "flag": drawn([True, False]),
            "time": drawn(times),
        }
    )
    write_table(tmp_path / "columns.csv", table)
    rows = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    write_csv(tmp_path / "rows.csv", list(table), rows)
    assert (tmp_path / "columns.csv").read_bytes() == (tmp_path / "rows.csv").read_bytes()
