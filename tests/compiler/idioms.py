"""Things that research code does, each as a function that can sit in a step or inside a network's `forward`."""

import collections
import copy
import functools
import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 4
IDIOMS = {}


def idiom(function):
    IDIOMS[function.__name__] = function
    return function


def linear():
    return nn.Linear(WIDTH, WIDTH, bias=False)


class WithFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = linear(), linear()

    def forward(self, x):
        features = self.body(x).tanh()
        return features, self.head(features)

    def encode(self, x):
        return self.body(x).sin()


class ActorCritic(WithFeatures):
    def forward(self, x):
        return self.body(x).tanh(), self.head(x).tanh()


class WithDistances(WithFeatures):
    """The derivative of its second output is infinite."""

    def forward(self, x):
        features = self.body(x)
        return features, (features[:, None] - self.head(x)[:1] * 0 - features).square().sum(-1).sqrt()


class ReadsBank(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear()
        self.register_buffer("bank", torch.randn(WIDTH, WIDTH))

    def forward(self, x):
        return self.layer(x) * self.bank.clone()


class Scaled(ReadsBank):
    def forward(self, x, rate):
        return torch.add(x, self.layer(x).tanh(), alpha=1 - rate)


class Gated(ReadsBank):
    """Eager saves neither its input nor its output, and compiled code can do with those two alone."""

    def forward(self, x):
        return (x * 2).sin() * self.layer.weight.sum(0) * 1


class Parts(nn.Module):
    """All that the idioms use. `rate` is changed after each step."""

    def __init__(self):
        super().__init__()
        self.layer, self.other, self.noisy = linear(), linear(), nn.Sequential(linear(), nn.Dropout(0.25), nn.Tanh())
        self.featured, self.actor_critic, self.distances = WithFeatures(), ActorCritic(), WithDistances()
        self.banked, self.scaled, self.gated = ReadsBank(), Scaled(), Gated()
        self.normalized = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH, affine=False))
        self.register_buffer("average", torch.ones(WIDTH, WIDTH))
        self.rate, self.history = 0.5, []
        self.recent = collections.deque([torch.ones(WIDTH, WIDTH)] * 2, maxlen=2)

    @functools.cached_property
    def noise(self):
        return torch.randn(WIDTH, WIDTH)


class Network(Parts):
    """Does the idioms inside its `forward`."""

    def __init__(self, names):
        super().__init__()
        self.names = names

    def forward(self, x):
        for name in self.names:
            x = IDIOMS[name](self, x)
        return x


@idiom
def hooks_a_feature(parts, x):
    features, output = parts.featured(x)
    features.register_hook(torch.neg)
    return output + 0.1 * features


@idiom
def differentiates_by_a_feature(parts, x):
    features, output = parts.featured(x)
    (gradient,) = torch.autograd.grad(output.square().sum() + features.sum(), features, retain_graph=True)
    return parts.featured.head(features + gradient)


@idiom
def runs_separate_backward_passes(parts, x):
    action, value = parts.actor_critic(x.detach())
    (gradient,) = torch.autograd.grad(value.square().sum(), parts.actor_critic.head.weight)
    return x + action * gradient


@idiom
def leaves_an_output_unused(parts, x):
    return parts.actor_critic(x)[0]


@idiom
def keeps_an_output_with_an_infinite_derivative(parts, x):
    features, parts.kept = parts.distances(x)
    return features


@idiom
def overwrites_a_buffer_that_it_has_read(parts, x):
    output = parts.banked(x)
    parts.banked.bank.copy_(x.detach().cos())
    return output


@idiom
def overwrites_it_unnoticed(parts, x):
    output = parts.banked(x)
    parts.banked.bank.data.copy_(x.detach().cos())
    return output


@idiom
def adds_to_an_input_and_an_output(parts, x):
    x = x + 1
    output = parts.gated(x)
    x += output
    output += 1
    return x * output.tanh()


@idiom
def mixes_in_place(parts, x):
    parts.average[:, 1:3] = parts.average.flip(0)[:, 1:3] + x.detach()[:, :2]
    mixed = x.detach().clone()
    mixed[:, 1:3] = mixed.flip(0)[:, 1:3]
    return x + parts.layer(mixed + parts.average).tanh()


@idiom
def follows_a_schedule(parts, x):
    return parts.scaled(x, parts.rate)


@idiom
def averages_with_a_schedule(parts, x):
    with torch.no_grad():
        parts.average.mul_(parts.rate).add_(parts.layer.weight, alpha=1 - parts.rate)
    return parts.layer(x) + parts.average


class RoundThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient

    @staticmethod
    def jvp(ctx, tangent):
        return tangent


@idiom
def has_a_custom_rule_under_jvp(parts, x):
    value, change = torch.func.jvp(lambda x: parts.other(RoundThrough.apply(x * 0)), (x,), (torch.ones_like(x),))
    _, slope = torch.func.jvp(lambda x: RoundThrough.apply(parts.layer(x)), (x,), (torch.ones_like(x),))
    return x + value + change + slope


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(output := x.sigmoid())
        return output

    @staticmethod
    def backward(ctx, gradient):
        (output,) = ctx.saved_tensors
        return gradient * output * (1 - output)


class StopsTheGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None


@idiom
def applies_custom_functions(parts, x):
    return Swish.apply(parts.layer(x)) + StopsTheGradient.apply(parts.other(x))


@idiom
def penalizes_a_gradient_through_dropout(parts, x):
    point = x.detach().requires_grad_()
    return x + torch.autograd.grad(parts.noisy(point).sum(), point, create_graph=True)[0]


@idiom
def recomputes_dropout(parts, x):
    return checkpoint(parts.noisy, x, use_reentrant=False)


@idiom
def recomputes_dropout_reentrantly(parts, x):
    return checkpoint(parts.noisy, parts.layer(x), use_reentrant=True)


@idiom
def recomputes_batch_normalization(parts, x):
    return checkpoint(parts.normalized, x, use_reentrant=False)


@idiom
def normalizes_compiled_and_eagerly(parts, x):
    return parts.normalized[1](x) + parts.normalized(x)


@idiom
def catches_an_invalid_distribution(parts, x):
    try:
        return torch.distributions.Normal(parts.layer(x), x.detach().new_tensor(-1.0)).mean
    except ValueError:
        return parts.other(x)


@idiom
def catches_a_failed_factorization(parts, x):
    """It fails from the third step on, when the graph has long been checked."""
    features = parts.normalized(x).tanh()
    identity = torch.eye(WIDTH)
    kernel = features @ features.T + identity * (2.5 - parts.normalized[1].num_batches_tracked.clone()).sign() * 20
    try:
        return torch.linalg.cholesky(kernel)
    except torch.linalg.LinAlgError:
        return features


@idiom
def runs_a_shallow_copy(parts, x):
    twin = copy.copy(parts.featured)
    twin._modules = {"body": parts.other, "head": parts.layer}
    return twin(x)[1] + twin.encode(x) + parts.featured.encode(x)


@idiom
def clones_a_layer_by_hand(parts, x):
    twin = nn.Linear.__new__(nn.Linear)
    twin.__dict__ = parts.layer.__dict__.copy()
    twin._parameters = {"weight": parts.layer.weight.cos(), "bias": None}
    return twin(x) + parts.layer(x)


@functools.lru_cache
def projection(owner):
    return torch.randn(WIDTH, WIDTH)


@idiom
def caches_a_random_tensor(parts, x):
    return parts.layer(x @ projection(parts))


@idiom
def draws_in_python(parts, x):
    return parts.layer(x) * random.uniform(0.5, 1)


@idiom
def appends_to_a_list(parts, x):
    parts.history.append(x.detach())
    return parts.layer(x) + torch.stack(parts.history).mean(0)


@idiom
def runs_a_teacher_first(parts, x):
    with torch.no_grad():
        target = parts.other(x) + parts.layer(x)
    return parts.layer(x) - 0.5 * target


@idiom
def keeps_a_window(parts, x):
    parts.recent.append(x.detach())
    return parts.layer(x) + torch.stack(list(parts.recent)).sum(0)


@idiom
def counts_in_its_dict(parts, x):
    parts.__dict__["calls"] = parts.__dict__.get("calls", 0) + 1
    return parts.layer(x) / parts.calls


@idiom
def has_a_cached_property(parts, x):
    return parts.layer(x + parts.noise)


@idiom
def wastes_a_draw(parts, x):
    torch.randn_like(x)
    return parts.noisy(x)
