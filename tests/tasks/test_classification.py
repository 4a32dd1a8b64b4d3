import pytest
import torch
from torch import nn

import expt
from expt.tasks import Classification


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("weights", [None, [0.5, 2.0, 1.0]])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_loss_over_weight_is_torchs_mean(soft, weights, smoothing):
    logits = torch.randn(9, 3)
    target = torch.rand(9, 3).softmax(dim=1) if soft else torch.tensor([0, 1, 2, 255, 1, 1, 0, 255, 2])
    task = Classification(label_smoothing=smoothing, class_weights=weights, ignore_index=255)
    output = task(nn.Identity(), (logits, target))
    ignored = {} if soft else {"ignore_index": 255}
    expected = nn.functional.cross_entropy(
        logits, target, weights and torch.tensor(weights), label_smoothing=smoothing, **ignored
    )
    torch.testing.assert_close(output.loss / output.weight, expected)


@pytest.mark.parametrize(
    ("task", "batch", "message"),
    [
        (Classification(), (torch.zeros(2, 3), torch.tensor([0, 3])), "classes 0 to 2"),
        (Classification(), (torch.zeros(2, 3), torch.tensor([0.0, 1.0])), "one integer"),
        (Classification(), (torch.zeros(2, 3), ("cat", "dog")), "a target of str"),
        (Classification(), {"image": torch.zeros(2, 3)}, "dicts with 'y'"),
        (Classification(class_weights=[1, 2]), (torch.zeros(2, 3), torch.tensor([0, 1])), "each of the 3 classes"),
    ],
)
def test_misfits_are_explained(task, batch, message):
    with pytest.raises(expt.ExptError, match=message):
        task(nn.Identity(), batch)


@pytest.mark.parametrize("samples", [50, 2000])  # Python counts the few, and torch the many
@pytest.mark.parametrize("ignored", [-100, 1])
def test_training_accuracy_and_weight_leave_out_ignored_labels(samples, ignored):
    logits, labels = torch.randn(samples, 3), torch.randint(3, (samples,))
    labels[::4] = ignored
    output, counted = Classification(ignore_index=ignored)(torch.nn.Identity(), (logits, labels)), labels != ignored
    assert output.weight == counted.sum()
    assert float(output.values["acc"]) == pytest.approx((logits.argmax(1) == labels)[counted].float().mean().item())


@pytest.mark.parametrize("target", [[-0.6, 0.8], [3.0, 0.0]])
def test_the_targets_of_a_regression_are_not_taken_for_soft_labels(target):
    with pytest.raises(expt.DataError, match="task=regression"):
        Classification()(nn.Identity(), (torch.zeros(1, 2), torch.tensor([target])))
