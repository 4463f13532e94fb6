"""Things that constructors do. Each function builds a module."""

import copy
import dataclasses
import functools
import io
import math
import pickle
import types

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.nn import init
from torch.nn.utils import parametrizations, prune
from torch.testing._internal.two_tensor import TwoTensor

from tests.meta.oracle import Holder

IDIOMS = {}
STAY_DEFERRED = []


def idiom(build):
    IDIOMS[build.__name__] = build
    return build


def stays_deferred(build):
    """An idiom none of whose parameters may get data while it is recorded."""
    STAY_DEFERRED.append(build.__name__)
    return idiom(build)


def blank(*shape):
    return nn.Parameter(torch.empty(shape))


@stays_deferred
def stock_layers():
    return nn.ModuleList(
        [
            nn.Linear(70, 90),
            nn.Bilinear(3, 4, 5),
            nn.Conv2d(4, 6, 3, groups=2),
            nn.ConvTranspose3d(2, 3, 2),
            nn.Embedding(100, 50, padding_idx=3),
            nn.EmbeddingBag(9, 4),
            nn.BatchNorm2d(5),
            nn.GroupNorm(2, 4),
            nn.RMSNorm(7),
            nn.PReLU(3),
            nn.MultiheadAttention(8, 2, add_bias_kv=True, kdim=4),
            nn.AdaptiveLogSoftmaxWithLoss(16, 20, [5, 10]),
        ]
    )


@stays_deferred
def transformer():
    return nn.Transformer(16, 2, 2, 2, 32, batch_first=True)


@stays_deferred
def recurrent():
    return nn.ModuleList([nn.LSTM(5, 6, 2, bidirectional=True, proj_size=3), nn.GRU(4, 4), nn.RNNCell(3, 3)])


@stays_deferred
def tied_weights():
    model = Holder(embed=nn.Embedding(90, 60), head=nn.Linear(60, 90))
    model.head.weight = model.embed.weight
    return model


@stays_deferred
def tied_through_data():
    model = Holder(a=nn.Linear(4, 6), b=nn.Linear(6, 4))
    model.b.weight.data = model.a.weight.data.t()
    init.normal_(model.b.weight)
    return model


@stays_deferred
def parameters_cut_from_one_tensor():
    flat = torch.randn(30)
    model = Holder(a=nn.Parameter(flat[:12].view(3, 4)), b=nn.Parameter(flat[12::2]), flat=flat)
    model.a.data[1].mul_(3)
    return model


@stays_deferred
def every_initializer():
    model = nn.ParameterList(blank(6, 6) for _ in range(9))
    steps = [init.xavier_uniform_, init.xavier_normal_, init.kaiming_normal_, init.eye_, init.orthogonal_]
    steps += [init.trunc_normal_, init.ones_, init.zeros_, functools.partial(init.constant_, val=0.3)]
    for step, parameter in zip(steps, model, strict=True):
        step(parameter)
    return model


@stays_deferred
def dirac_and_sparse():
    return Holder(a=init.dirac_(blank(4, 4, 3, 3)), b=init.sparse_(blank(10, 4), 0.3))


@stays_deferred
def truncated_normals():
    bounds = [(-2, 2), (-0.5, 0.5), (1.0, 1.2)]
    return nn.ParameterList([*(init.trunc_normal_(blank(80, 70), a=a, b=b) for a, b in bounds), torch.rand(20)])


@stays_deferred
def truncated_normal_by_inversion():
    weight = blank(80, 70)
    with torch.no_grad():
        weight.uniform_(-0.9, 0.9).erfinv_().mul_(0.02 * math.sqrt(2)).add_(0.1).clamp_(min=-2, max=2)
    return Holder(weight=weight)


@stays_deferred
def every_distribution():
    in_place = ["exponential_", "cauchy_", "log_normal_", "bernoulli_", "random_"]
    values = [getattr(torch.empty(20), name)() for name in in_place]
    values += [torch.randperm(9), torch.randint(5, (7,)), torch.multinomial(torch.rand(3, 8), 2), torch.rand(3)]
    values += [torch.poisson(torch.rand(5) * 4), torch.normal(torch.rand(4), 2.0), torch.normal(1.0, 2.0, (40,))]
    values += [torch.bernoulli(torch.rand(9)), F.dropout(torch.ones(30)), torch.randn_like(values[0])]
    values += [torch.randn(()), torch.randn(17, dtype=torch.cfloat), torch.randint_like(values[0], 3, 9)]
    return Holder(values=values, last=nn.Linear(3, 3))


@idiom
def distribution_objects():
    kinds = torch.distributions
    values = [kinds.Normal(0.0, 2.0).sample((9,)), kinds.Gamma(2.0, 1.0).sample((5,))]
    values += [kinds.Dirichlet(torch.ones(4)).sample(), kinds.Categorical(torch.rand(4)).sample((3,))]
    return Holder(values=values, last=nn.Linear(3, 3))


@stays_deferred
def draws_in_every_dtype():
    dtypes = (torch.bfloat16, torch.float16, torch.float64, torch.float32)
    draws = [(draw, size) for draw in (torch.rand, torch.randn) for size in (3, 16, 37, 5003)]
    return nn.ParameterList(draw(size, dtype=dtype) for dtype in dtypes for draw, size in draws)


@stays_deferred
def rotary_tables():
    model = nn.Linear(3, 3)
    frequencies = 1.0 / 10000 ** (torch.arange(0, 16, 2).float() / 16)
    angles = torch.outer(torch.arange(32, device=frequencies.device), frequencies)
    model.register_buffer("cos", torch.cat([angles, angles], -1).cos(), persistent=False)
    model.register_buffer("mask", torch.ones(8, 8, dtype=torch.bool).tril().view(1, 1, 8, 8))
    model.register_buffer("positions", torch.arange(9).expand(2, -1))
    model.polar = torch.polar(torch.ones_like(angles), angles)
    return model


@stays_deferred
def assignment_by_index():
    table = torch.zeros(10, 8)
    table[:, 0::2] = torch.sin(torch.arange(10.0)[:, None] * torch.rand(4))
    table[[1, 3], 1] = 5
    table[table > 0.5] = -1
    table[torch.tensor([2, 4])] += 1
    table[0, 0] = torch.tensor(3.0)
    table[np.array([5, 6])] = torch.rand(8)
    table[7] = table[7].flip(0)
    return Holder(table=nn.Parameter(table), picked=table[[0, 2]], rows=table[range(3)], big=table[table > 0])


@stays_deferred
def looks_at_values():
    layer = nn.Linear(8, 8)
    rates = [rate.item() for rate in torch.linspace(0, 0.1, 4)]
    scale = float(layer.weight.detach().std()) + sum(torch.rand(3).tolist()) + int(torch.randint(9, ())) + sum(rates)
    if layer.bias.sum() > -100 and torch.allclose(layer.bias, layer.bias) and f"{layer.bias[0]:.2f}":
        layer.weight.data.div_(scale)
    return Holder(layer=layer, after=nn.Linear(int(torch.tensor([2, 3]).prod()), 2))


@stays_deferred
def rejection_sampling():
    weight = torch.randn(12, 12)
    while (bad := weight.abs() > 1).any():
        weight[bad] = torch.randn(int(bad.sum()))
    return Holder(weight=nn.Parameter(weight), after=nn.Linear(3, 3))


@stays_deferred
def tensors_as_sizes():
    size = torch.arange(5).max()
    return Holder(a=nn.Parameter(torch.randn(size, 2)), b=torch.arange(size), c=torch.rand(9)[:size], d=[0] * size)


@stays_deferred
def reseeds():
    first = nn.Linear(8, 8)
    torch.manual_seed(5)
    second = nn.Linear(8, 8)
    torch.manual_seed(5)
    return nn.Sequential(first, second, nn.Linear(8, 8))


@stays_deferred
def forks_the_generator():
    first = nn.Linear(8, 8)
    with torch.random.fork_rng(devices=[]):
        second = nn.Linear(8, 8)
        torch.manual_seed(torch.initial_seed() + 1)
        third = nn.Linear(8, 8)
    return nn.Sequential(first, second, third, nn.Linear(8, 8))


@idiom
def keeps_the_generators_state():
    first = nn.Linear(8, 8)
    twin = torch.Generator()
    twin.set_state(torch.get_rng_state())
    return Holder(first=first, a=torch.rand(20, generator=twin), b=torch.rand(20))


@idiom
def has_its_own_generator():
    generator = torch.Generator().manual_seed(3)
    a, b = torch.randn(40, generator=generator), init.trunc_normal_(blank(9, 9), generator=generator)
    return Holder(a=a, b=b, c=torch.randperm(7, generator=generator), d=nn.Linear(2, 2))


@idiom
def linear_algebra():
    matrix = torch.randn(6, 6)
    parts = [*torch.linalg.qr(matrix), *torch.linalg.svd(matrix), *torch.geqrf(matrix), torch.linalg.inv(matrix)]
    parts += [*torch.linalg.eigh(matrix @ matrix.T), torch.linalg.cholesky(matrix @ matrix.T + torch.eye(6))]
    return Holder(
        parts=[*parts, torch.fft.rfft(matrix), torch.matrix_exp(matrix), torch.einsum("ij,kj", matrix, matrix)]
    )


@idiom
def kernels_that_depend_on_the_device():
    matrix = torch.randn(5, 5)
    parts = [torch.linalg.svdvals(matrix), torch.norm(matrix, "nuc"), torch.linalg.matrix_rank(matrix)]
    parts += [*torch.svd_lowrank(matrix, 2), F.interpolate(torch.rand(1, 2, 4, 4), (7, 5), mode="bilinear")]
    return Holder(parts=[*parts, *torch.unravel_index(torch.randint(6, (4,)), (2, 3))], after=nn.Linear(3, 3))


@idiom
def parametrized():
    kinds = (parametrizations.orthogonal, parametrizations.spectral_norm, parametrizations.weight_norm)
    return nn.ModuleList(kind(nn.Linear(5, 7)) for kind in kinds)


@stays_deferred
def old_weight_norm():
    return nn.ModuleList([nn.utils.weight_norm(nn.Conv1d(3, 4, 2)), nn.utils.spectral_norm(nn.Linear(4, 4))])


@stays_deferred
def pruned():
    return prune.l1_unstructured(prune.random_unstructured(nn.Linear(6, 6), "bias", 2), "weight", 0.5)


@stays_deferred
def dry_run_updates_statistics():
    body = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.InstanceNorm2d(3, track_running_stats=True))
    body.extend([nn.Dropout(), nn.MaxPool2d(2), nn.Flatten()])
    return nn.Sequential(body, nn.Linear(body(torch.randn(2, 2, 8, 8)).shape[1], 2))


@idiom
def dry_run_of_sequence_layers():
    model = Holder(rnn=nn.LSTM(4, 8), attention=nn.TransformerEncoderLayer(8, 2, 16), embed=nn.Embedding(5, 4))
    with torch.no_grad():
        model.seen = model.attention(model.rnn(model.embed(torch.tensor([[1, 2], [3, 4]])))[0])
    model.after = nn.Linear(3, 3)
    return model


@idiom
def dry_run_under_autocast():
    layer = nn.Linear(8, 8)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        return Holder(layer=layer, seen=layer(torch.rand(2, 8)))


@idiom
def takes_a_training_step():
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    layer(torch.rand(3, 4)).square().sum().backward()
    optimizer.step()
    return Holder(layer=layer, gradient=layer.weight.grad)


@idiom
def lazy_modules():
    model = nn.Sequential(nn.LazyConv1d(3, 2), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(4))
    model(torch.randn(2, 2, 5))
    return Holder(used=model, unused=nn.LazyLinear(3))


@idiom
def writes_through_numpy():
    layer, table = nn.Linear(4, 4), torch.zeros(3, 3)
    row = table[1]
    layer.weight.detach().numpy()[0] = 7
    array = np.asarray(table)
    table.add_(1)
    array[1] *= 5
    return Holder(layer=layer, table=table, row=row, later=table * torch.rand(3))


@idiom
def reads_from_numpy():
    array = np.random.rand(4, 4).astype(np.float32)
    layer = nn.Linear(4, 4)
    layer.weight.data.copy_(torch.from_numpy(array))
    total = layer.bias.data + torch.from_numpy(array)
    array[:] = 0
    layer.bias.data = torch.tensor(np.random.rand(4), dtype=torch.float32)
    return Holder(layer=layer, total=total, shared=nn.Parameter(torch.from_numpy(array)), sine=np.sin(torch.rand(3)))


@idiom
def compares_addresses():
    a, b = nn.Linear(3, 3), nn.Linear(3, 3)
    assert a.weight.data_ptr() != b.weight.data_ptr()
    assert a.weight.data_ptr() == a.weight.view(-1).data_ptr() != 0
    assert b.bias.untyped_storage().data_ptr() != 0
    return nn.Sequential(a, b)


@dataclasses.dataclass(frozen=True, slots=True)
class Tables:
    sin: torch.Tensor
    more: tuple


@stays_deferred
def tensors_in_containers():
    hidden, scale = nn.Parameter(torch.randn(3)), torch.rand(3)
    return Holder(
        listed=[torch.rand(2), [torch.rand(3)]],
        mapped={"a": {"b": torch.rand(2)}},
        tables=Tables(torch.rand(2), (torch.rand(4),)),
        space=types.SimpleNamespace(value=torch.rand(2)),
        closure=lambda x, shift=torch.rand(3): x * scale + hidden + shift,  # noqa: B008
        bound=functools.partial(torch.add, other=torch.rand(3)),
        unregistered=[nn.Linear(2, 2)],
    )


class Tagged(nn.Parameter):
    def __new__(cls, data, tag):
        self = super().__new__(cls, data)
        self.tag = tag
        return self


class Marked(torch.Tensor):
    pass


@stays_deferred
def subclasses_and_attributes():
    model = Holder(a=Tagged(torch.randn(3), torch.rand(2)), b=nn.Parameter(torch.rand(2), requires_grad=False))
    model.b.scale = torch.rand(1)
    model.c = torch.rand(4).as_subclass(Marked) * 2
    model.d = nn.Buffer(torch.rand(2))
    return model


@idiom
def wrapper_subclass():
    weight = nn.Parameter(TwoTensor(torch.randn(3, 3), torch.rand(3, 3)))
    return Holder(weight=weight, untouched=TwoTensor(torch.rand(2), torch.rand(2)), after=nn.Linear(3, 3))


@stays_deferred
def converted():
    half = nn.Sequential(nn.Linear(70, 70), nn.BatchNorm1d(3)).to(torch.bfloat16)
    strided = nn.Conv2d(30, 30, 3).to(memory_format=torch.channels_last)
    init.normal_(strided.weight)
    return nn.Sequential(half, strided, nn.Linear(70, 70).half().double().cpu().to("cpu"), nn.LSTM(3, 3).double())


@stays_deferred
def other_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        return Holder(layer=nn.Linear(5, 5), ratio=torch.arange(5) / 3, full=torch.full((2,), 0.1), line=torch.eye(2))
    finally:
        torch.set_default_dtype(torch.float32)


@stays_deferred
def follows_another_tensor():
    weight = nn.Parameter(torch.randn(3, 3))
    values = [
        torch.ones(2, device=weight.device),
        weight.new_zeros(2),
        weight.new_tensor([1, 2]),
        weight.new(2).zero_(),
    ]
    values += [torch.arange(3).to(weight), torch.tensor([1]).type_as(weight), torch.rand(2).type(torch.DoubleTensor)]
    values += [torch.as_tensor(weight.data), torch.tensor([weight[0, 0].detach(), 2.0]), torch.full_like(weight, 2)]
    return Holder(weight=weight, values=values)


@idiom
def legacy_constructors():
    weight = nn.Parameter(torch.Tensor(70, 70))
    init.kaiming_uniform_(weight)
    values = [torch.FloatTensor(3, 2).uniform_(), torch.LongTensor([1, 2]), torch.Tensor([0.5]), torch.Tensor()]
    return Holder(weight=weight, values=[*values, torch.Tensor(torch.rand(3))])


@stays_deferred
def deep_copies():
    block = tied_through_data()
    block.scale = [torch.rand(3)]
    copies = [copy.deepcopy(block) for _ in range(2)]
    copies[0].a.weight.data.add_(1)
    return nn.ModuleList([block, *copies, copy.deepcopy(nn.LSTM(2, 2)), copy.deepcopy(tied_weights())])


@stays_deferred
def copies_a_sibling():
    student, teacher = nn.Linear(70, 70), nn.Linear(70, 70).requires_grad_(False)
    teacher.load_state_dict(student.state_dict())
    student.weight.data.mul_(2)
    return nn.Sequential(student, teacher)


@idiom
def saves_and_loads():
    file = io.BytesIO()
    torch.save(nn.Linear(4, 4).state_dict(), file)
    file.seek(0)
    layer, assigned = nn.Linear(4, 4), nn.Linear(4, 4)
    layer.load_state_dict(torch.load(file, weights_only=True))
    assigned.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())), assign=True)
    return nn.Sequential(layer, assigned, pickle.loads(pickle.dumps(nn.Linear(2, 2))))


@idiom
def metrics():
    accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
    return Holder(all=torchmetrics.MetricCollection([accuracy, torchmetrics.MeanMetric()]), copy=accuracy.clone())


@idiom
def out_arguments_and_resizing():
    grown, exact, resized = torch.empty(0), torch.empty(3), torch.rand(2)
    torch.add(torch.rand(3), 1, out=grown)
    torch.randn(3, out=exact)
    resized.resize_(2, 3)[1] = 1
    resized[0, 2] = 0
    sized = torch.empty(0).resize_(4).normal_()
    return Holder(values=[grown, exact, resized, sized, torch.rand(2, 3).t_().unsqueeze_(0), torch.rand(1).set_(exact)])


@idiom
def unusual_tensors():
    dense = torch.randn(4, 4)
    values = [
        dense.relu().to_sparse(),
        torch.sparse_coo_tensor(torch.arange(3)[None], torch.rand(3), check_invariants=True),
    ]
    values += [torch.randn(3, dtype=torch.cfloat).conj(), dense.view(torch.int32), dense.to(torch.float8_e4m3fn)]
    return Holder(values=[*values, torch.zeros(0, 3), torch.view_as_complex(torch.rand(3, 2)), dense.unique()])


@idiom
def writes_to_overlapping_and_listed_tensors():
    values = [torch.rand(5), torch.rand(5)]
    torch._foreach_mul_(values, 2.0)
    values[0][1:].copy_(values[1][:-1])
    values[1][:2].add_(values[1][3:])
    return Holder(values=values, sorted=list(values[0].sort()), parts=list(torch.rand(20).chunk(10)))


@idiom
def skips_initialization():
    layer = nn.utils.skip_init(nn.Linear, 4, 4)
    with torch.device("meta"):
        other = nn.Linear(4, 4)
    other.to_empty(device="cpu").reset_parameters()
    layer.reset_parameters()
    return nn.Sequential(layer, other)


@stays_deferred
def under_a_default_device():
    with torch.device("cpu"):
        return Holder(layer=nn.Linear(4, 4), table=torch.tensor([1.0, 2.0]) * torch.rand(2))


@idiom
def in_inference_mode():
    with torch.inference_mode():
        return Holder(table=F.normalize(torch.rand(3, 4)).reshape(-1).to(torch.float64).contiguous())


@idiom
def flattens_its_parameters():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()).detach() * 2, model.parameters())
    return model


@idiom
def scripted():
    def scale(x: torch.Tensor):
        return x * torch.rand(3) + torch.ones_like(x)

    return Holder(value=torch.jit.script(scale)(torch.rand(3)), layer=torch.jit.script(nn.Linear(3, 3)))


@idiom
def vectorized():
    return Holder(value=torch.vmap(torch.dot)(torch.rand(3, 4), torch.rand(3, 4)))


@idiom
def shares_memory_with_a_real_tensor():
    real, source = torch.from_numpy(np.zeros(3, np.float32)), torch.rand(3)
    hidden, alias = nn.Parameter(source), torch.rand(1).set_(real)
    source.numpy()[0] = 7
    real.add_(1)
    return Holder(real=real, alias=alias, source=source, closure=lambda: hidden, later=alias * 2)


@idiom
def sobol_points():
    engine = torch.quasirandom.SobolEngine(3, scramble=True)
    first = nn.Parameter(engine.draw(4))
    return Holder(first=first, later=engine.fast_forward(3).draw(2), after=nn.Linear(3, 3))


@idiom
def quantized():
    body = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 4), nn.LayerNorm(4)))
    channels = torch.quantize_per_channel(torch.rand(2, 3), torch.rand(2) + 0.1, torch.zeros(2).long(), 0, torch.qint8)
    with torch.no_grad():
        seen = body[1](body[0](torch.rand(2, 1, 4)))[0]
    return Holder(body=body, weight=body[0].weight().dequantize(), channels=channels.dequantize(), seen=seen)
