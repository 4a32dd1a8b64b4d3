"""Models that compute their own loss."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import expt
from expt.tasks import Accuracy, ModelLoss
from expt.tasks.totals import MetricTotals
from tests.small import fit

IDS = torch.randint(20, (19, 6), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(6) >= (torch.arange(19) % 7)[:, None], -100)  # some rows have none


class Tagger(nn.Embedding):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(20, 20)

    def forward(self, input_ids, labels=None):
        logits = super().forward(input_ids)
        return {"logits": logits, "loss": labels is not None and nn.functional.cross_entropy(logits.mT, labels)}


def tokens(labels=LABELS):
    samples = [{"input_ids": ids.tolist(), "labels": own.tolist()} for ids, own in zip(IDS, labels, strict=True)]
    return expt.Splits(samples, samples, class_names=["no", "yes"] if labels.ndim == 1 else None)


def assert_tokens_count_once(folder, make):
    results = [
        fit(folder / str(n), model := make(), tokens(), task=ModelLoss(), micro_batch=n, epochs=1) for n in (None, 1)
    ]
    output = model.eval()(input_ids=IDS, labels=LABELS)
    assert [result.metrics["val/loss"] for result in results] == pytest.approx([output["loss"].item()] * 2, rel=1e-5)


def test_the_loss_is_the_mean_over_all_tokens_however_they_are_batched(tmp_path):
    assert_tokens_count_once(tmp_path, Tagger)


def test_metrics_get_the_tokens_that_count(tmp_path):
    result = fit(tmp_path, model := Tagger(), tokens(), task=ModelLoss(extra_metrics={"acc": Accuracy()}))
    expected = (model(IDS)["logits"].argmax(2) == LABELS)[LABELS >= 0].float().mean()
    assert (result.metrics["val/acc"], result.monitor) == (pytest.approx(expected.item()), "val/loss")


def test_it_predicts_without_labels(tmp_path):
    fit(tmp_path, model := Tagger(), tokens(), task=ModelLoss(), max_steps=1)
    output = expt.Predictor(tmp_path, model=Tagger())({"input_ids": [1, 2]}).output
    np.testing.assert_array_equal(output, model.weight[1:3].detach())


@pytest.mark.parametrize(
    ("samples", "message"),
    [([{"input_ids": IDS[0]}] * 2, "need `labels` for that"), ([(IDS[0], 1)] * 2, "batch is a list")],
)
def test_mistakes(tmp_path, samples, message):
    with pytest.raises(expt.ExptError, match=message):
        fit(tmp_path, Tagger(), expt.Splits(samples), task=ModelLoss())


def decoder():
    import transformers

    torch.manual_seed(0)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, n_embd=12, n_layer=2, **dropouts))


def with_adapter():
    import peft

    return peft.get_peft_model(decoder(), peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))


@pytest.mark.slow
@pytest.mark.parametrize("make", [decoder, with_adapter])
def test_a_decoder_counts_next_tokens_and_is_exported_for_its_library(tmp_path, make):
    import peft

    assert_tokens_count_once(tmp_path, make)
    fit(tmp_path / "run", model := make(), tokens(), task=ModelLoss(), ckpt=expt.Checkpoints(save_frozen=False))
    out = expt.export(tmp_path / "run", tmp_path / "out", format="huggingface", model=make())
    (out / "tokenizer.json").write_text("{}")
    expt.export(tmp_path / "run", out, format="huggingface", model=make())
    read = type(model).from_pretrained(out) if make is decoder else peft.PeftModel.from_pretrained(decoder(), out)
    torch.testing.assert_close(read(input_ids=IDS).logits, model.eval()(input_ids=IDS).logits)
    assert not make()(input_ids=IDS).logits.allclose(read(input_ids=IDS).logits)
    assert ((out / "tokenizer.json").exists(), json.loads((out / "expt.json").read_text())["weights"]) == (True, "raw")
    own = [out / "head.safetensors", out / "old" / "expt.json", out / "old" / "model.safetensors"]
    (out / "old").mkdir()
    for path in own:
        path.write_text("mine")
    expt.export(tmp_path / "run", out, format="huggingface", model=make())
    assert [path.read_text() for path in own] == ["mine"] * 3
    next(out.glob("*config.json")).write_text("edited")
    with pytest.raises(expt.ConfigError, match=r"config\.json has been changed"):
        expt.export(tmp_path / "run", out, format="huggingface", model=make())
    with pytest.raises(expt.ConfigError, match="no earlier export"):
        expt.export(tmp_path / "run", tmp_path / "run", format="huggingface", model=make())


@pytest.mark.slow
def test_an_adapter_that_would_lack_trained_weights_is_not_written(tmp_path):
    def make():
        (model := with_adapter()).base_model.model.transformer.ln_f.requires_grad_(True)
        return model

    fit(tmp_path / "run", make(), tokens(), task=ModelLoss(), max_steps=2)
    with pytest.raises(expt.ExptError, match=r"would lack .*ln_f"):
        expt.export(tmp_path / "run", tmp_path / "out", format="huggingface", model=make())
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.slow
@pytest.mark.parametrize("task", [ModelLoss, expt.tasks.Classification])
def test_a_text_classifier_on_batch_encodings_predicts_and_goes_to_onnx(tmp_path, task):
    import onnxruntime
    import transformers

    def make():
        torch.manual_seed(0)
        config = transformers.DistilBertConfig(vocab_size=20, dim=12, n_layers=1, hidden_dim=8)
        return transformers.DistilBertForSequenceClassification(config)

    rows = [{"input_ids": ids.tolist(), "attention_mask": [1] * 5 + [0], "labels": int(ids[0] > 9)} for ids in IDS]
    samples = list(map(transformers.BatchEncoding, rows))
    fit(tmp_path, model := make(), expt.Splits(samples, samples, class_names=["no", "yes"]), task=task())
    given = {"input_ids": IDS[:2, :4], "attention_mask": torch.tensor([[1, 1, 0, 0], [1, 1, 1, 1]])}
    expected = model.eval()(**given).logits.detach()
    prediction = expt.Predictor(tmp_path, model=make())({name: each[0] for name, each in given.items()})
    assert prediction.scores["yes"] == pytest.approx(expected[0].softmax(0)[1].item())
    session = onnxruntime.InferenceSession(expt.export(tmp_path, tmp_path / "model.onnx", model=make()))
    np.testing.assert_allclose(session.run(None, {k: v.numpy() for k, v in given.items()})[0], expected, atol=1e-5)
    config = transformers.AutoConfig.from_pretrained(
        expt.export(tmp_path, tmp_path / "out", format="huggingface", model=make())
    )
    assert (config.id2label, config.label2id) == ({0: "no", 1: "yes"}, {"no": 0, "yes": 1})


def test_a_model_without_save_pretrained_is_refused_a_folder(tmp_path):
    fit(tmp_path, Tagger(), tokens(), task=ModelLoss(), max_steps=1)
    with pytest.raises(expt.ConfigError, match="--format safetensors"):
        expt.export(tmp_path, tmp_path / "out", format="huggingface", model=Tagger())


@pytest.mark.slow
@pytest.mark.parametrize("task", [ModelLoss(), expt.tasks.Classification()])
def test_a_field_reaches_the_model_through_pefts_wrapper(task):
    import peft
    import transformers

    config = transformers.BertConfig(vocab_size=20, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    model = peft.get_peft_model(
        transformers.BertForSequenceClassification(config), peft.LoraConfig(task_type="SEQ_CLS")
    )
    inputs = {"input_ids": IDS, "token_type_ids": IDS % 2}
    output = task(model.eval(), inputs | {"label": IDS[:, 0] % 2})
    assert output.prediction.equal(model(**inputs).logits)


def test_a_metric_that_knows_the_ignored_label_gets_whole_sequences():
    class Tagger(torch.nn.Module):
        def forward(self, x, labels):
            return {"logits": x, "loss": torch.nn.functional.cross_entropy(x.movedim(-1, 1), labels)}

    class WholeSentences:
        ignore_index, higher_is_better = -100, True

        def sums(self, scores, labels):
            right = ((scores.argmax(1) == labels) | (labels == -100)).all(dim=1)
            return torch.tensor([right.sum(), len(right)])

        def score(self, sums):
            return sums[0] / sums[1]

    task = ModelLoss(mean_over="tokens", extra_metrics={"whole": WholeSentences(), "acc": Accuracy()})
    said, labels = torch.tensor([[0, 1, 1], [1, 1, 0]]), torch.tensor([[0, 1, -100], [1, 0, 0]])
    output = task(Tagger().eval(), {"x": torch.eye(2)[said], "labels": labels})
    totals = MetricTotals(task.metrics, torch.device("cpu"))
    totals.add(0, (output.prediction, output.target))
    assert {name: float(score) for name, score in totals.scores().items()} == {"whole": 0.5, "acc": 0.8}


def test_a_ctc_models_frames_in_the_padding_are_blank_for_metrics():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    convolutions = {"conv_dim": [8], "conv_stride": [10], "conv_kernel": [10], "num_conv_pos_embeddings": 2}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=4, **sizes, **convolutions)).eval()
    model.lm_head.bias.data[3] = 100
    mask = (torch.arange(60) < torch.tensor([[60], [30]])).long()
    batch = {"input_values": torch.randn(2, 60), "attention_mask": mask, "labels": torch.tensor([[1], [2]])}
    output = ModelLoss(mean_over="nothing", extra_metrics={"unused": Accuracy()})(model, batch)
    assert output.prediction.argmax(-1).tolist() == [[3] * 6, [3, 3, 3, 0, 0, 0]]
