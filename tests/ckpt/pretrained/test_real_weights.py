"""Published weights. These tests skip where the hub is out of reach."""

import pytest
import torch

import expt
from tests.harness import result
from tests.needs import need_fashion_mnist, on_hub

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hub")]  # a group starts early, and fine-tuning is long
RESNET, BERT = "timm/resnet18.a1_in1k", "google-bert/bert-base-uncased"


def test_resnet18_loads_whole():
    report = expt.load_weights(expt.models.ResNet(1000), on_hub(RESNET), strict=True)
    assert (report.loaded_parameters, report.share, report.renamed) == (11_689_512, 1, {})


@torch.no_grad()
def test_bert_base_loads_into_the_vit_and_attends_as_bert_does():
    import transformers

    address, model = on_hub(BERT), expt.models.ViT(10, depth=12).eval()
    report = expt.load_weights(model, address, rule_sets="bert_to_vit")
    assert set(report.loaded) == {key for key in model.state_dict() if key.startswith("blocks.")}
    assert (report.loaded_parameters, report.unexpected) == (85_054_464, [])
    bert = transformers.BertModel.from_pretrained(BERT).eval()
    states = bert(torch.tensor([[101, 7592, 1010, 2088, 999, 102]]), output_hidden_states=True).hidden_states
    for layer, block, tokens in zip(bert.encoder.layer, model.blocks, states[:-1], strict=True):
        theirs = layer.attention.output.dense(layer.attention.self(tokens)[0])
        torch.testing.assert_close(block.attn(tokens), theirs, atol=1e-4, rtol=0)


def test_fine_tuning_resnet18_beats_training_from_scratch(project):
    address = on_hub(RESNET)
    need_fashion_mnist()

    def accuracy(path):
        fewer_passes = "engine.eval_every_epochs=null", "ckpt.every_epochs=null"
        fewer_passes += "engine.eval_batches=24", "engine.final_eval_batches=24"
        job = project.start("experiment=fine_tune", f"ckpt.init.path={path}", *fewer_passes).wait(900)
        assert job.status == 0, job.err
        return result(project.latest)["metrics"]["val/acc"]

    assert accuracy(address) > accuracy("null") + 0.01
