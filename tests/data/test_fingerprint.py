import numpy as np
import pandas as pd
import pytest
import torch

import expt
from expt.data.fingerprint import data_changes, fingerprint, sample_digest


class Table(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        raise AssertionError("no training sample is read")


def hugging_face(rows):
    import datasets

    return datasets.Dataset.from_list(rows)


HOLDERS = {
    "hugging face": hugging_face,
    "hugging face, for torch": lambda rows: hugging_face(rows).with_format("torch"),
    "hugging face, within a data set": lambda rows: Table(hugging_face(rows)),
    "pandas": lambda rows: Table(pd.DataFrame(rows)),
    "list": Table,
}


def rows(folder="/here", **changed):
    made = [{"file": f"{folder}/{number}.png", "text": f"word {number}", "label": number % 2} for number in range(300)]
    made[123] |= changed
    return made


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_one_changed_cell_shows_and_a_moved_folder_does_not(holder):
    def changes(new):
        return data_changes(*(fingerprint(expt.Splits(holder(each))) for each in (rows(), new)))

    assert not changes(rows())
    assert not changes(rows("/there"))
    assert changes(rows(label=0))
    assert changes(rows(text="other"))


def test_another_order_or_selection_of_hugging_face_rows_shows():
    whole = hugging_face(rows())
    views = whole.select(range(100)), whole.select(range(1, 101)), whole.shuffle(seed=0).select(range(100))
    assert len({repr(fingerprint(expt.Splits(view))) for view in views}) == 3


@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy, lambda tokens: tokens.reshape(2, -1)])
def test_a_huge_array_is_read_in_a_few_places(tmp_path, form):
    tokens = np.memmap(tmp_path / "tokens", np.int16, "w+", shape=2**32)
    before = fingerprint(expt.Splits(Table(form(tokens))))
    tokens[2**31 + 5] = 1
    assert list(data_changes(before, fingerprint(expt.Splits(Table(form(tokens)))))) == ["train content"]
    assert not data_changes(before | {"train content": "one of spaced rows"}, before)


@pytest.mark.parametrize("labels", [torch.tensor(np.zeros(0, np.int64)), torch.tensor([[7, 8]])[:, 0]])
def test_an_image_may_have_one_box_or_none(labels):
    assert sample_digest({"labels": labels}) == sample_digest({"labels": torch.tensor(labels.tolist()).long()})
