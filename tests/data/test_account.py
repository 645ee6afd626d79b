import json
import pickle

import numpy as np
import pytest

from sb3_axiom.cli import main
from sb3_axiom.data import Account, LogWarning, Transitions

PUMPS = """Pump report
machine;step;obs;action;reward;done;operator
;;m;;€;;
A;0;1,5;0;1;0;Ana
B;0;7,5;1;2;0;Bo
# shift change
A;1;2,5;0;3;1;Ana
B;1;8,5;1;4;0;Bo
Total;;;;10;;
"""


def test_the_account_of_a_table(load):
    with pytest.warns(LogWarning, match="dropped"):
        account = load(PUMPS).account
    data = json.loads(json.dumps(account.to_dict()))
    assert Account.from_dict(data) == account
    assert [(note["kind"], note["rows"], note["warning"]) for note in data.pop("notes")] == [
        ("skipped", [1], False),
        ("skipped", [6], False),
        ("skipped", [3], False),
        ("skipped", [9], False),
        ("moved", [7, 8], False),
        ("dropped", [8], True),
    ]
    roles = {"observations": "obs", "actions": "action", "rewards": "reward", "dones": "done"}
    assert data == {
        "rows": 4,
        "steps": 3,
        "format": {"separator": ";", "decimal": ","},
        "columns": {role: [name] for role, name in {**roles, "episode": "machine", "order": "step"}.items()},
        "passed_over": ["operator"],
        "ends": {"terminated": 1, "episode": 1},
    }


def test_info_prints_the_account(tmp_path, capsys):
    (tmp_path / "pumps.csv").write_text("PK " + PUMPS, encoding="utf-8")  # It starts as a zip does.
    assert main(["info", str(tmp_path / "pumps.csv")]) == 0
    text = capsys.readouterr().out
    for line in "steps: 3", "  3 steps from 4 rows", "  passed over: operator", "  note: skipped comments (line 6)":
        assert line in text.splitlines()
    assert "  warning: dropped the last row" in text
    assert main(["info", str(tmp_path / "pumps.csv"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["account"]["passed_over"] == ["operator"]


def test_the_account_of_an_npz_file(tmp_path):
    steps = {
        "obs": [1, 2, 3, 4],
        "acts": [0] * 4,
        "rews": [0, 7, 0, 0],
        "dones": [0, 0, 0, 1],
        "timeouts": [0, 1, 0, 0],
    }
    np.savez(tmp_path / "log.npz", **steps, **{"infos/cost": np.ones(4), "infos/qpos": np.ones((4, 2)), "seed": 0})
    with pytest.warns(LogWarning, match=r"log\.npz: dropped.*rewards of 7 in all \(row 1\)"):
        account = Transitions.load(tmp_path / "log.npz").account
    assert (account.rows, account.steps, account.ends) == (4, 3, {"terminated": 1, "truncated": 1})
    assert (account.columns["infos"], account.passed_over) == (["infos/cost"], ["seed", "infos/qpos"])


def test_a_note_counts_every_row_and_lists_a_few():
    log = Transitions.from_arrays(np.zeros(20), np.zeros(20), np.zeros(20), truncations=[0, 1] * 10)
    (note,) = log.account.notes
    assert (note.count, note.rows, note.warning) == (10, [1, 3, 5, 7, 9], False)
    assert note.text.endswith("(rows 1, 3, 5, 7, 9 and 5 more)")


def test_a_pickle_with_no_account_opens():
    log = Transitions.from_arrays([1, 2], [0], [1])
    del vars(log)["account"]
    assert pickle.loads(pickle.dumps(log)).account == Account()
