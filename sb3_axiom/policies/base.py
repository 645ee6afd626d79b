"""What the policies of every family share."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_axiom import checks
from sb3_axiom.networks.base import Network, Predictor, Shared
from sb3_axiom.networks.constraints import Constraints
from sb3_axiom.networks.extractors import (
    CNNS,
    Encoder,
    FlatExtractor,
    GridExtractor,
    MultiInputExtractor,
    NoFeatures,
    SetExtractor,
    is_large_grid,
    is_small_grid,
)
from sb3_axiom.networks.layers import Dropout, LayerStyle, submodule, training_pass
from sb3_axiom.networks.optimizers import new_optimizer
from sb3_axiom.networks.preprocessing import LEAF_KEY, Preprocessor, Tensors
from sb3_axiom.networks.reward_scale import RewardScale
from sb3_axiom.networks.rows import RowEncoder
from sb3_axiom.networks.stages import Stages
from sb3_axiom.networks.values import ValueNetwork, last_layers
from sb3_axiom.policies.old_keys import current_keys
from sb3_axiom.policies.vectors import Vector
from sb3_axiom.spaces import ActionCodec, Arrays, Leaf, ObservationCodec, by_name
from sb3_axiom.spaces.description import describe

#: With either among its keywords, a policy has none of our default optimiser.
OPTIMIZER_KEYS = frozenset({"optimizer_class", "optimizer_kwargs"})
EXTRACTORS = {"MlpPolicy": FlatExtractor, "CnnPolicy": GridExtractor, "MultiInputPolicy": MultiInputExtractor}
ROW_ARCH = (32,)


Module = TypeVar("Module", bound=nn.Module)
Policy = TypeVar("Policy", bound="AxiomPolicy")


def is_as_written(options: Mapping[str, Any]) -> bool:
    """Whether a policy with these keywords gets nothing of its class's default network."""
    return bool(options.get("plain")) and options.get("net_arch") is not None


class AxiomPolicy(Predictor):
    """The base of our policies. Its arguments, but for ``SET_BY_ALGORITHM``, are the keys of ``policy_kwargs``.

    :param net_arch: The widths of the hidden layers. Naming them changes no other default.
    :param activation_fn: The activation's class.
    :param features_extractor_class: As in SB3: it gets one-hot vectors, and images with their channels first.
    :param features_extractor_kwargs: Its keywords.
    :param normalize_images: Divide images by 255.
    :param optimizer_class: The optimiser's class.
    :param optimizer_kwargs: Its keywords, apart from the learning rate.
    :param head_arch: The widths of the hidden layers in each head of a Q-network, after those of ``net_arch``.
    :param layer_norm: Put LayerNorm before each activation.
    :param dropout: The share of hidden units to drop in the passes that compute gradients.
    :param sigma_init: The noisy layers' first σ, times ``sqrt(fan_in)``.
    :param scalar_keys: Discrete parts of the observation that enter as one number in [0, 1], and not one-hot.
    :param plain: Build a ``net_arch`` and a convolution as SB3 does, with none of our additions but those that are named.
    :param row_arch: The widths of the layers that embed each row of a set: ``[32]`` by default. With ``shared_components``
        there are none by default, and with some each component also sees a summary of all.
    """

    #: Arguments that the algorithm sets from its own.
    SET_BY_ALGORITHM = ("default_network", "dueling", "noisy", "normalize_obs", "risk", "use_sde")
    #: How many numbers describe an action's return.
    n_quantiles = 1
    #: The keys of its state dict that the matching policy of SB3's lacks.
    OWN_KEYS: tuple[str, ...] = ("reward_scale._extra_state",)
    reward_scale: RewardScale = submodule()
    #: What is legal. ``choose`` and ``project`` apply them in a loss.
    constraints: Constraints = submodule()
    _anchor: th.Tensor
    _gave_vector = False

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: Any = None,
        activation_fn: Callable[[], nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] = MultiInputExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        head_arch: Sequence[int] | None = None,
        layer_norm: bool = False,
        dropout: float = 0.0,
        sigma_init: float = 0.5,
        scalar_keys: Sequence[str] = (),
        dueling: bool = False,
        noisy: bool = False,
        normalize_obs: bool = False,
        plain: bool = False,
        row_arch: Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class,
            dict(features_extractor_kwargs or {}),
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=dict(optimizer_kwargs or {}),
            squash_output=isinstance(action_space, spaces.Box),
        )
        if not normalize_images and features_extractor_class is MultiInputExtractor:
            self.features_extractor_kwargs["normalized_image"] = True
        self.net_arch, self.head_arch, self.row_arch, self.activation_fn = net_arch, head_arch, row_arch, activation_fn
        self.layer_norm, self.dropout, self.sigma_init = layer_norm, dropout, sigma_init
        self.scalar_keys = [scalar_keys] if isinstance(scalar_keys, str) else list(scalar_keys)
        self.dueling, self.noisy, self.normalize_obs, self.plain = dueling, noisy, normalize_obs, plain
        self._first_rate = lr_schedule(1)
        #: Whether other weights take the place of its own now and then, under the lock.
        self._is_contested = False
        self.style = LayerStyle(activation_fn, layer_norm, dropout > 0, sigma_init if noisy else None)

        self.observation_codec = ObservationCodec(describe(observation_space))
        self.action_codec = ActionCodec(describe(action_space, "action"))
        if self.observation_codec.sets:
            self._check_sets()
        self.preprocessor = self._make_preprocessor()
        self.reward_scale = RewardScale()
        self.register_buffer("_anchor", th.zeros(0), persistent=False)
        self.constraints = Constraints(self.action_codec, self.observation_codec)
        self.shared = Shared(self.observation_codec, self.action_codec, self.constraints, self.reward_scale)
        self.set_constraints({})

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get("_modules", {}).get(name), Network) and not isinstance(value, Network):
            raise AttributeError(
                f"{name} must be a network of sb3_axiom.networks, not a {type(value).__name__}; to use layers of your own, "
                "replace its features_extractor, or the layers after that, which have SB3's names"
            )
        is_ours = type(self).__module__.startswith("sb3_axiom.")
        if name == "features_extractor" and isinstance(value, nn.Module) and is_ours:
            raise AttributeError("nothing would use the policy's own features_extractor; replace that of each network")
        super().__setattr__(name, value)
        if isinstance(value, Network):
            value.observation_space, value.action_space = self.observation_space, self.action_space
            value.shared, value._squash_output = self.shared, self.squash_output
            self.note_arguments()

    def note_arguments(self) -> None:
        """Let the networks know how to build this policy again, for their own ``save``."""
        self.shared.recipe = type(self), self._get_constructor_parameters()

    def set_stages(self, stages: Stages | None) -> None:
        """Take the stages whose ``observation_space`` it was built on."""
        self.stages = self.shared.stages = stages
        for stage in stages.members if stages else ():
            if stage.gains is not None and stage.key in self.preprocessor.standardized:
                self.preprocessor.standardized[stage.key].gains = th.tensor(stage.gains, dtype=th.float32)

    def set_constraints(self, specs: Mapping[str, Any]) -> None:
        """:param specs: For each constraint after the observation's mask: the object, or its name with its settings."""
        self.constraints.replace(({"mask": "mask"} if self.action_codec.n_branches else {}) | dict(specs), self)
        self._modules["constraints"] = self._modules.pop("constraints")  # Their weights come last in a vector.
        self.note_arguments()

    @classmethod
    def keywords(cls) -> dict[str, Any]:
        """The constructor's optional arguments, with their defaults."""
        return checks.keyword_defaults(cls, last=AxiomPolicy)

    @classmethod
    def own_keywords(cls) -> set[str]:
        """The keys that ``policy_kwargs`` may have."""
        return cls.keywords().keys() - set(cls.SET_BY_ALGORITHM)

    @classmethod
    def check_net_arch(cls, net_arch: Any) -> None:
        checks.check_widths("net_arch", net_arch)

    def _check_sets(self) -> None:
        codec, extractor = self.observation_codec, self.features_extractor_class
        self.row_arch = list(ROW_ARCH if self.row_arch is None else self.row_arch)
        if not self.row_arch:
            raise ValueError(
                "policy_kwargs['row_arch'] needs a layer with which to embed the rows of a set, such as [32]"
            )
        if len(codec.sets) == len(codec.inputs) and extractor not in (FlatExtractor, MultiInputExtractor):
            raise ValueError(
                f"the rows of {codec.sets[0].name!r} have a network of their own, which leaves nothing for a CNN or a "
                "features extractor; use MlpPolicy or MultiInputPolicy, and size it with policy_kwargs['row_arch']"
            )

    @property
    def row_style(self) -> LayerStyle:
        """Of the layers that embed the rows of a set. As in any features extractor, they have no noise or LayerNorm."""
        return LayerStyle(self.activation_fn)

    @property
    def _adapts_to_grids(self) -> bool:
        """An extractor of the user's, or of SB3's, gets what SB3 would give it."""
        return not self.plain and self.features_extractor_class in (GridExtractor, MultiInputExtractor)

    def _make_preprocessor(self) -> Preprocessor:
        codec, divides = self.observation_codec, self.normalize_images
        standardized = {leaf.name for leaf in codec.inputs if self._standardizes(leaf)}
        measures_images = self.normalize_obs and divides and self._adapts_to_grids
        grids = {leaf.name for leaf in codec.inputs if leaf.is_image and measures_images}
        return Preprocessor(codec, self.scalar_keys, divides, standardized, grids, keeps_ids=not self.plain)

    def _standardizes(self, leaf: Leaf) -> bool:
        if not self.normalize_obs or leaf.kind != "box" or leaf.dtype == bool:
            return False
        # A convolution needs the same scale at every cell, so a uint8 image is standardised only where it is flattened.
        extractor = self.features_extractor_class
        return (
            not leaf.is_image
            or extractor is FlatExtractor
            or (extractor is MultiInputExtractor and is_small_grid(leaf.shape))
        )

    @property
    def is_convolutional(self) -> bool:
        """Whether the features come from a CNN that ends in a dense layer of its own."""
        return self.features_extractor_class in CNNS

    @property
    def has_large_convolution(self) -> bool:
        """Whether it has a convolution, and an input as large as those of the Nature CNN."""
        is_large = any(is_large_grid(leaf.shape) for leaf in self.observation_codec.inputs)
        return is_large and any(isinstance(module, nn.Conv2d) for module in self.modules())

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        options = ({"pads": True} if self._adapts_to_grids else {}) | self.features_extractor_kwargs
        cls: Any = self.features_extractor_class
        make, space = partial(cls, **options), self.preprocessor.space
        extractor: BaseFeaturesExtractor
        if any(not leaf.by_row for leaf in self.observation_codec.sets):
            extractor = SetExtractor(space, make, partial(RowEncoder, widths=self.row_arch or (), style=self.row_style))
        else:
            extractor = NoFeatures(space) if self.preprocessor.chosen and not self.preprocessor.parts else make(space)
        if any(isinstance(x, nn.modules.lazy.LazyModuleMixin) for x in extractor.modules()):
            leaves = self.observation_codec.inputs
            example = {x.name: th.tensor(np.clip(0, x.low, x.high)[None]) for x in leaves}
            with th.no_grad():  # A lazy layer makes its weights at its first call.
                extractor.eval()(self.preprocessor.to(self.device)(example))
        return extractor.train()

    def make_encoder(self) -> Encoder:
        """From raw observations to ``features_dim`` numbers."""
        return Encoder(self.preprocessor, self.make_features_extractor())

    def make_optimizer(
        self, parameters: Iterable[nn.Parameter], lr_schedule: Schedule | None = None
    ) -> th.optim.Optimizer:
        """Of ``optimizer_class``. Its first learning rate is by default that of the policy's schedule."""
        options, rate = self.optimizer_kwargs, self._first_rate if lr_schedule is None else lr_schedule(1)
        if self.optimizer_class in (th.optim.Adam, th.optim.AdamW) and not {"fused", "foreach"} & set(options):
            options = {**options, "fused": True}
        return new_optimizer(self.optimizer_class, parameters, lr=rate, **options)

    def make_target(self, network: Module) -> Module:
        """A copy, to follow the network as a phase's target. Give it a name that ends in ``_target``, as SB3 does."""
        kept: dict[int, Any] = {id(x): x for x in (self.preprocessor, self.shared)}
        # What ``weight_norm`` computes from its parameters has a history, which ``deepcopy`` refuses.
        tensors = [x for module in network.modules() for x in vars(module).values() if isinstance(x, th.Tensor)]
        return copy.deepcopy(network, kept | {id(x): x.detach().clone() for x in tensors if not x.is_leaf}).eval()

    @staticmethod
    @th.no_grad()
    def copy_weights(network: nn.Module, target: nn.Module) -> None:
        """Make a network that was built alike the target of this one."""
        for own, other in zip(target.eval().state_dict().values(), network.state_dict().values(), strict=True):
            own.copy_(other)

    def online_modules(self) -> list[nn.Module]:
        """Its children, but for the targets."""
        return [module for name, module in self.named_children() if not name.endswith("_target") and name != "stages"]

    def n_weights(self) -> int:
        """How many numbers it learns."""
        return sum(x.numel() for x in {*nn.ModuleList(self.online_modules()).parameters(), *self.parameters(False)})

    def warn_of_idle_options(self) -> None:
        """For the end of a constructor: ``layer_norm`` and ``dropout`` act on hidden layers, and there may be none."""
        if self.row_arch and not any(isinstance(module, RowEncoder) for module in self.modules()):
            raise ValueError(
                "policy_kwargs['row_arch'] needs a Sequence, choose_from or shared_components; leave it out"
            )
        for name, kind in (("layer_norm", nn.LayerNorm), ("dropout", Dropout)):
            if getattr(self, name) and not any(isinstance(module, kind) for module in self.modules()):
                warnings.warn(
                    f"policy_kwargs[{name!r}] does nothing here, as the network has no hidden layer after its features "
                    "extractor; give net_arch some, such as [256]",
                    stacklevel=2,
                )

    @cached_property
    def _modules_with_modes(self) -> list[nn.Module]:
        return self._find_modules_with_modes()

    def review_modes(self) -> None:
        """Go to eval mode, with any layer that has been added since."""
        if (found := self.eval()._find_modules_with_modes()) != self._modules_with_modes:
            self._modules_with_modes = found

    def _find_modules_with_modes(self) -> list[nn.Module]:
        """Our own layers have no modes, and switching a module takes as long as a small layer's pass."""
        return [network for network in self.online_modules() if not all(map(_has_no_modes, network.modules()))]

    @property
    def device(self) -> th.device:
        return self._anchor.device  # SB3's walks the modules, which takes as long as acting.

    def set_training_mode(self, mode: bool) -> None:
        """Switch the online networks, for a features extractor's batch norm or dropout. Targets stay in eval mode."""
        for module in self._modules_with_modes:
            if module.training != mode:
                module.train(mode)

    def between_updates(self) -> Any:
        return self.shared.lock if self._modules_with_modes or self._is_contested else nullcontext()

    def outputs(self, observations: Tensors, quantiles: bool = False) -> Tensors:
        """What the policy makes of raw observations, in a form that can be traced. Its choices keep their mask.

        :return: Of ``choices`` (``[batch, branches]``, counted from 0), ``parameters`` (in [-1, 1]), ``q_values`` or
            ``logits`` and, on request, ``quantiles``, those that the family has. Values are in the units of the rewards
            that it was given.
        """
        raise NotImplementedError

    def decide(self, observations: Tensors, quantiles: bool = False) -> Tensors:
        """``outputs``, within the constraints. It serves acting, ``predict`` and export."""
        constraints = self.constraints
        with training_pass():
            observations = constraints.masked(observations)
            outputs = self._checked(self.outputs(observations, quantiles))
            if "parameters" in outputs:
                outputs["parameters"] = constraints.project(observations, outputs["parameters"])
            is_open = self.action_codec.n_branches and "choices" not in outputs
            if is_open or constraints.narrowing or constraints.computes_mask:
                outputs = outputs | {"choices": constraints.choose(observations, self.scores_in(outputs))}
        return outputs

    def _checked(self, outputs: Any) -> Tensors:
        codec, name = self.action_codec, type(self).__name__
        if not isinstance(outputs, Mapping):
            raise ValueError(f"{name}.outputs must return a dict of tensors, not a {type(outputs).__name__}")
        for key, width in (
            ("q_values", codec.n_actions),
            ("logits", codec.n_actions),
            ("parameters", codec.n_parameters),
        ):
            if key in outputs and outputs[key].shape[1:] != (width,) and not codec.by_row:
                shape = tuple(outputs[key].shape)
                raise ValueError(f"{name}.outputs must give {key} of shape (batch, {width}), not {shape}")
        return dict(outputs)

    def scores_in(self, outputs: Tensors) -> th.Tensor:
        """``[batch, actions]``: what its choices maximise."""
        if not outputs.keys() & {"q_values", "logits"}:
            raise ValueError(f"{type(self).__name__}.outputs must give q_values or logits, from which to choose")
        return outputs["q_values" if "q_values" in outputs else "logits"]

    def forward(self, observation: Any, deterministic: bool = True) -> th.Tensor:
        return self._predict(observation, deterministic)

    def _predict(self, observation: Any, deterministic: bool = True) -> th.Tensor:
        outputs = self.decide(by_name(observation))
        if "parameters" not in outputs:
            return outputs["choices"].squeeze(1)
        return th.cat([outputs[name].float() for name in ("choices", "parameters") if name in outputs], dim=1)

    @th.no_grad()
    def measure(self, experience: Iterable[tuple[Arrays, np.ndarray]], reward_scale: float | str) -> None:
        """Take batches of observations and rewards into the scaling.

        When the factor on rewards changes, so do the last layers, which keeps the values in reward units as they were
        (van Hasselt et al. 2016). The exception is the first factor: the networks have seen no reward before it.
        """
        scale = self.reward_scale
        is_first = reward_scale == "auto" and not scale.is_measured
        for observations, rewards in experience:
            self.preprocessor.measure(observations)
            scale.measure(rewards)
        before, scale.factor = scale.factor, scale.proposal(is_first) if reward_scale == "auto" else float(reward_scale)
        if scale.factor != before and not is_first:
            self.rescale_values(scale.factor / before)

    @th.no_grad()
    def rescale_values(self, ratio: float) -> None:
        """Multiply every value that it gives."""
        networks: list[nn.Module] = [x for x in self.modules() if isinstance(x, ValueNetwork)]
        for network in (x for x in self.children() if isinstance(x, Network)):  # Its layers may have been replaced.
            networks += [x for name, x in network.named_children() if name.startswith(("q_net", "quantile_net", "qf"))]
        for parameter in nn.ModuleList(layer for network in networks for layer in last_layers(network)).parameters():
            parameter.mul_(ratio)

    def with_current_keys(self, state: Mapping[str, Any], network: nn.Module | None = None) -> dict[str, Any]:
        """A state dict of the policy or of one of its networks, which may have the keys of an earlier release."""
        renamed = current_keys(self if network is None else network, state)
        return {renamed.get(key, key): value for key, value in state.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """As in torch. It also takes the state dict of the matching policy of SB3's, and that of an earlier release."""
        state = self.with_current_keys(state_dict)
        if strict:
            own = self.state_dict() | {"reward_scale._extra_state": RewardScale().get_extra_state()}
            state = {key: own[key] for key in self.OWN_KEYS} | state
        result = super().load_state_dict({k: x for k, x in state.items() if not LEAF_KEY.search(k)}, False, assign)
        missing, unexpected = self.preprocessor.load_statistics(state)
        result.missing_keys[:] = missing + [key for key in result.missing_keys if not LEAF_KEY.search(key)]
        result.unexpected_keys.extend(unexpected)
        if strict and any(result):
            raise RuntimeError(f"the state dict lacks the keys {result[0]}, and has the unexpected keys {result[1]}")
        return result

    def parameters_to_vector(self) -> np.ndarray:
        """As in SB3. The array also carries the scaling that goes with these weights, for ``load_from_vector``."""
        vector, self._gave_vector = super().parameters_to_vector().view(Vector), True
        vector.scaling = copy.deepcopy((self.preprocessor.state_dict(), self.reward_scale.get_extra_state()))
        return vector

    @th.no_grad()
    def load_from_vector(self, vector: np.ndarray) -> None:
        """As in SB3, but in place, so that nothing has to be recorded again."""
        parameters = list(self.parameters())
        parts = th.as_tensor(np.asarray(vector)).split([parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.copy_(part.view_as(parameter))
        if scaling := getattr(vector, "scaling", None):
            if scaling[0].keys() != self.preprocessor.state_dict().keys():
                raise ValueError("the vector is from a policy with another normalize_obs, so the weights would not fit")
            self.preprocessor.load_state_dict(scaling[0])
            self.reward_scale.set_extra_state(scaling[1])
        elif self.preprocessor.has_statistics and not self._gave_vector:
            warnings.warn(
                "this policy keeps its own statistics for normalize_obs, which a plain array does not hold; to copy another "
                "policy, use load_state_dict(other.state_dict()), or give the very array of its parameters_to_vector()",
                stacklevel=3,
            )

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = [name for name in self.keywords() if hasattr(self, name)]
        own = {name: getattr(self, name) for name in names}
        own["stages"] = self.shared.stages and self.shared.stages.arguments
        own["constraints"] = {name: spec for name, spec in self.constraints.specs.items() if name != "mask"}
        return {**super()._get_constructor_parameters(), "lr_schedule": self._dummy_schedule, **own}

    @classmethod
    def from_arguments(cls: type[Policy], arguments: Mapping[str, Any]) -> Policy:
        """A policy with new weights, from what ``save`` keeps of how it was built."""
        arguments = {"plain": True, **arguments}  # As the policies were whose files lack that key.
        earlier = {name: {name: x} for name in ("support", "budget") if (x := arguments.pop(name, None)) is not None}
        specs, stages = arguments.pop("constraints", earlier), arguments.pop("stages", None)
        policy = cls(**arguments)
        policy.set_stages(stages and Stages(*stages))
        policy.set_constraints(specs)
        return policy

    @classmethod
    def load(cls: type[Policy], path: str, device: th.device | str = "auto") -> Policy:
        """As in SB3, this is a pickle."""
        saved = th.load(path, map_location="cpu", weights_only=False)
        policy = cls.from_arguments(saved["data"])
        policy.load_state_dict(saved["state_dict"])
        return policy.to(get_device(device))


def uncompiled(policy: Any) -> Any:
    """The policy itself, from inside ``torch.compile``'s wrapper if it has one."""
    return getattr(policy, "_orig_mod", policy)


def _has_no_modes(module: nn.Module) -> bool:
    home = type(module).__module__
    kinds = ("container", "flatten", "linear", "conv", "normalization", "activation")
    is_plain = home.startswith("sb3_axiom.") or home.removeprefix("torch.nn.modules.") in kinds
    return is_plain and not isinstance(module, nn.RReLU | nn.MultiheadAttention)
