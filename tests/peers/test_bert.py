"""A MindSpore port of transformers' BERT, with signatures of its own, against the real one."""

import math

import mindspore as ms
import pytest
import torch
from mindspore import nn, ops
from transformers import BertConfig, BertModel

import gradsmith as gs
from tests.tools.port.recorded import assert_clean, faulty

WIDTH, HEADS, INNER, WORDS, PLACES, LAYERS = 16, 2, 32, 30, 12, 2
# MindSpore's own float32 tanh has four right digits on the CPU.
tanh = gs.op(lambda x: gs.tanh(x))


class Embeddings(nn.Cell):
    def __init__(self):
        super().__init__()
        self.word_embeddings, self.position_embeddings = (
            nn.Embedding(WORDS, WIDTH),
            nn.Embedding(PLACES, WIDTH),
        )
        self.token_type_embeddings = nn.Embedding(2, WIDTH)
        self.LayerNorm, self.dropout = nn.LayerNorm((WIDTH,), epsilon=1e-12), nn.Dropout(p=0.1)

    def construct(self, ids):
        total = self.word_embeddings(ids) + self.token_type_embeddings(ops.zeros_like(ids))
        return self.dropout(self.LayerNorm(total + self.position_embeddings(ops.arange(ids.shape[1])[None])))


class SelfAttention(nn.Cell):
    def __init__(self, rate):
        super().__init__()
        self.query, self.key, self.value = (nn.Dense(WIDTH, WIDTH) for _ in range(3))
        self.dropout = nn.Dropout(p=rate)

    def construct(self, h, mask=None):
        q, k, v = (
            one(h).reshape(*h.shape[:2], HEADS, -1).swapaxes(1, 2)
            for one in (self.query, self.key, self.value)
        )
        scores = q @ k.swapaxes(2, 3) / math.sqrt(WIDTH // HEADS)
        if mask is not None:
            scores = ops.masked_fill(scores, ~mask, -1e30) if mask.dtype == ms.bool_ else scores + mask
        return (self.dropout(ops.softmax(scores)) @ v).swapaxes(1, 2).reshape(h.shape)


class Output(nn.Cell):
    def __init__(self, width):
        super().__init__()
        self.dense, self.dropout = nn.Dense(width, WIDTH), nn.Dropout(p=0.1)
        self.LayerNorm = nn.LayerNorm((WIDTH,), epsilon=1e-12)

    def construct(self, h, residual):
        return self.LayerNorm(self.dropout(self.dense(h)) + residual)


class Attention(nn.Cell):
    def __init__(self, rate):
        super().__init__()
        self.self, self.output = SelfAttention(rate), Output(WIDTH)

    def construct(self, h, mask=None):
        return self.output(self.self(h, mask), h)


class Intermediate(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dense, self.intermediate_act_fn = nn.Dense(WIDTH, INNER), gs.mindspore.Layer(gs.ops.gelu)

    def construct(self, h):
        return self.intermediate_act_fn(self.dense(h))


class Layer(nn.Cell):
    def __init__(self, rate):
        super().__init__()
        self.attention, self.intermediate, self.output = Attention(rate), Intermediate(), Output(INNER)

    def construct(self, h, mask=None):
        h = self.attention(h, mask)
        return self.output(self.intermediate(h), h)


class Encoder(nn.Cell):
    def __init__(self, rate):
        super().__init__()
        self.layer = nn.CellList([Layer(rate) for _ in range(LAYERS)])

    def construct(self, h, mask=None):
        for layer in self.layer:
            h = layer(h, mask)
        return h


class Pooler(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dense, self.activation = nn.Dense(WIDTH, WIDTH), gs.mindspore.Layer(tanh)

    def construct(self, h):
        return self.activation(self.dense(h[:, 0]))


class Bert(nn.Cell):
    def __init__(self, is_additive, rate=0.1):
        super().__init__()
        self.embeddings, self.encoder, self.pooler = Embeddings(), Encoder(rate), Pooler()
        self.is_additive = is_additive

    def construct(self, ids, padding_mask):
        size = ids.shape[1]
        mask = ops.broadcast_to(padding_mask[:, None, None] > 0, (-1, 1, size, size))
        mask = (~mask).astype(ms.float32) * torch.finfo().min if self.is_additive else mask
        h = self.encoder(self.embeddings(ids), mask)
        return h, self.pooler(h)


def recording(attention, training):
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        intermediate_size=INNER,
        max_position_embeddings=PLACES,
        attn_implementation=attention,
    )
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    return gs.record(
        BertModel(config).train(training), torch.randint(1, WORDS, (2, 6)), kwargs={"attention_mask": mask}
    )


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("training", [False, True])
def test_a_right_port_is_clean(attention, training):
    report = gs.diff(recording(attention, training), Bert(attention == "eager"))
    assert_clean(report)
    assert "unpaired-noise" not in {finding.code for finding in report.findings}


def test_another_rate_in_attention_is_one_cause():
    report = gs.diff(recording("sdpa", True), Bert(False, rate=0.11))
    assert faulty(report) == [f"encoder.layer.{index}.attention.self" for index in range(LAYERS)]
    assert str(report).count("\nerror ") == 1
