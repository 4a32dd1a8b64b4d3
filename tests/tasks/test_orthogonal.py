import pytest
import torch

import expt
from expt.models import PointNet, PointNeXt
from expt.tasks import Classification, OrthogonalClassification

BATCH = {"pos": torch.linspace(-1, 1, 4 * 16 * 3).sin().view(4, 16, 3), "y": torch.arange(4)}


def test_the_penalty_is_added_in_training_only():
    model = PointNet(4, local_widths=[5], feature_transform=True, dropout=0.0)
    change = model.feature_transform.head[-1].bias
    change.data = torch.eye(5).flatten()  # each matrix is then 2 I, and A At - I is 3 I
    output = OrthogonalClassification(penalty=0.5)(model, BATCH)
    extra = output.loss - Classification()(model, BATCH).loss
    assert (extra.item(), output.values["orthogonality_error"].item()) == pytest.approx((0.5 * 4 * 45, 45))
    torch.testing.assert_close(torch.autograd.grad(extra, change)[0], 48 * torch.eye(5).flatten(), atol=1e-3, rtol=0)
    model.eval()
    assert OrthogonalClassification()(model, BATCH).loss == Classification()(model, BATCH).loss


@pytest.mark.parametrize("model", [PointNet(4), PointNeXt(4, stages=0)], ids=["no T-Net", "another network"])
def test_a_model_without_the_matrices_is_refused(model):
    with pytest.raises(expt.ConfigError, match=r"model\.feature_transform=true"):
        OrthogonalClassification()(model, BATCH)
