"""Neurons and recurrences: scans over time, which is axis 0 unless `axis` says otherwise."""

from typing import Literal, get_args

from gradsmith.errors import GradsmithError
from gradsmith.language import maths as gs
from gradsmith.language.maths import Tensor
from gradsmith.language.signature import State
from gradsmith.ops import spikes
from gradsmith.runtime.op import scan

Reset = Literal["zero", "subtract", "none"]
Surrogate = Literal["atan", "sigmoid", "fast_sigmoid", "triangle", "rect", "exp", "erf", "softsign", "ste"]


def _spike(excess: Tensor, fire_at_threshold: bool, surrogate: str, alpha: float | None) -> Tensor:
    if surrogate not in get_args(Surrogate):
        raise GradsmithError(
            f"A neuron got the unknown `surrogate` {surrogate!r}.\nPass one of "
            f"{', '.join(get_args(Surrogate))}."
        )
    options = {} if alpha is None else {"alpha": alpha}
    return getattr(spikes, f"spike_{surrogate}")(excess, fire_at_zero=fire_at_threshold, **options)


def _reset(
    v: Tensor, spike: Tensor, threshold: Tensor, reset: str, detach: bool, rest: float | None = None
) -> Tensor:
    if reset not in get_args(Reset):
        raise GradsmithError(
            f"A neuron got the unknown `reset` {reset!r}.\nPass one of {', '.join(get_args(Reset))}."
        )
    spike = gs.stop_gradient(spike) if detach else spike
    if reset == "zero":
        return v * (1 - spike) if rest is None else v * (1 - spike) + rest * spike
    return v - spike * threshold if reset == "subtract" else v


@scan
def lif(
    x: Tensor,
    decay: Tensor = 0.5,
    threshold: Tensor = 1.0,
    v: Tensor = State(0.0),
    *,
    reset: Reset = "zero",
    detach_reset: bool = False,
    fire_at_threshold: bool = True,
    surrogate: Surrogate = "atan",
    alpha: float | None = None,
    scale_input: bool = False,
    rest: float | None = None,
    late_reset: bool = False,
) -> Tensor:
    """The leaky integrate-and-fire neuron: h = decay v + x, which spikes where it reaches `threshold`.

    After a spike `v` is 0, or h - threshold for "subtract", or h for "none". `surrogate` names one of the
    `spike_` ops, and `alpha` is its option. `scale_input` multiplies x by 1 - decay. With `rest`, the voltage
    decays towards that, and "zero" resets to it. With `late_reset`, `v` is h, and the next step resets it:
    "subtract" then takes off the threshold after the decay.
    From Gerstner and Kistler, "Spiking Neuron Models" (2002).
    """

    def charged(v: Tensor) -> Tensor:
        leaked = decay * v if rest is None else decay * (v - rest) + rest
        return leaked + (x * (1 - decay) if scale_input else x)

    def fired(v: Tensor) -> Tensor:
        return _spike(v - threshold, fire_at_threshold, surrogate, alpha)

    if not late_reset:
        h = charged(v)
        spike = fired(h)
        return spike, _reset(h, spike, threshold, reset, detach_reset, rest)
    if reset == "zero":
        h = charged(_reset(v, fired(v), threshold, reset, detach_reset, rest))
    else:
        h = _reset(charged(v), fired(v), threshold, reset, detach_reset)
    return fired(h), h


@scan
def synaptic_lif(
    x: Tensor,
    synapse_decay: Tensor = 0.5,
    decay: Tensor = 0.5,
    threshold: Tensor = 1.0,
    current: Tensor = State(0.0),
    v: Tensor = State(0.0),
    *,
    reset: Reset = "zero",
    detach_reset: bool = False,
    fire_at_threshold: bool = True,
    surrogate: Surrogate = "atan",
    alpha: float | None = None,
    late_reset: bool = False,
) -> Tensor:
    """`lif`, fed by a current that decays too: current = synapse_decay current + x.

    With `late_reset`, "zero" also discards the current of the step after a spike.
    From Neftci et al., "Surrogate Gradient Learning in Spiking Neural Networks" (2019).
    """
    current = synapse_decay * current + x
    h = decay * v + current
    if late_reset:
        h = _reset(
            h, _spike(v - threshold, fire_at_threshold, surrogate, alpha), threshold, reset, detach_reset
        )
    spike = _spike(h - threshold, fire_at_threshold, surrogate, alpha)
    return spike, current, h if late_reset else _reset(h, spike, threshold, reset, detach_reset)


@scan
def adaptive_lif(
    x: Tensor,
    decay: Tensor = 0.5,
    threshold: Tensor = 1.0,
    gain: Tensor = 0.5,
    trace_decay: Tensor = 0.9,
    v: Tensor = State(0.0),
    trace: Tensor = State(0.0),
    *,
    reset: Reset = "zero",
    detach_reset: bool = False,
    fire_at_threshold: bool = True,
    surrogate: Surrogate = "atan",
    alpha: float | None = None,
) -> Tensor:
    """`lif`, with the threshold raised by gain trace. After each step, trace = trace_decay trace + spike.

    "subtract" takes off the raised threshold.
    From Bellec et al., "Long short-term memory and learning-to-learn in networks of spiking neurons" (2018).
    """
    h, raised = decay * v + x, threshold + gain * trace
    spike = _spike(h - raised, fire_at_threshold, surrogate, alpha)
    return spike, _reset(h, spike, raised, reset, detach_reset), trace_decay * trace + spike


@scan
def linear_recurrence(a: Tensor, b: Tensor, h: Tensor = State(0.0)) -> Tensor:
    """h = a h + b, which is also the result. minGRU, HGRN and RG-LRU are this, with gates as `a` and `b`.

    From Martin and Cundy, "Parallelizing Linear Recurrent Neural Nets Over Sequence Length" (2018).
    """
    h = a * h + b
    return h, h
