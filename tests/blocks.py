"""Small models that several test files use."""

import torch
import torch.nn.functional as F
from torch import nn


class Layers(nn.Module):
    """`forward(self, *inputs)` over the given modules and parameters."""

    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if isinstance(member, torch.Tensor) else member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def trained(norm):
    """A norm whose gain and bias are not their initial ones and zeros."""
    for parameter in norm.parameters():
        parameter.data.normal_(0.5, 0.5)
    return norm


class LlamaNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gelu_block(width=200):
    return Layers(
        lambda m, x: x + F.gelu(m.linear(m.norm(x))), norm=trained(nn.LayerNorm(width)), linear=nn.Linear(width, width)
    )


def gelu_mlp(width=128, hidden=256):
    up, down = nn.Linear(width, hidden), nn.Linear(hidden, width)
    return Layers(lambda m, x: x + m.down(F.gelu(m.up(m.norm(x)))), norm=trained(nn.LayerNorm(width)), up=up, down=down)


def llama_mlp(width=128, hidden=200, bias=False):
    def forward(m, x):
        h = m.norm(x)
        return x + m.down(F.silu(m.gate(h)) * m.up(h))

    gate, up, down = (nn.Linear(*shape, bias) for shape in [(width, hidden), (width, hidden), (hidden, width)])
    return Layers(forward, norm=LlamaNorm(width), gate=gate, up=up, down=down)


def gated(k, n, bias=False):
    return Layers(lambda m, x: F.silu(m.a(x)) * m.b(x), a=nn.Linear(k, n, bias), b=nn.Linear(k, n, bias))


def projections(width=128, kv=48):
    """An attention block up to its heads. As in Whisper, k has no bias."""

    def forward(m, x):
        h = m.norm(x)
        return [layer(h).unflatten(-1, (-1, 16)).softmax(-1) for layer in (m.q, m.k, m.v)]

    q, k, v = nn.Linear(width, width), nn.Linear(width, kv, bias=False), nn.Linear(width, kv)
    return Layers(forward, norm=trained(nn.LayerNorm(width)), q=q, k=k, v=v)


def ada_block(width=128):
    """adaLN: each batch item has its own shift, scale and gate."""

    def forward(m, x, modulation):
        shift, scale, gate = modulation.chunk(3, dim=1)
        h = F.layer_norm(x, (width,)) * (1 + scale[:, None]) + shift[:, None]
        return x + gate[:, None] * m.linear(h)

    return Layers(forward, linear=nn.Linear(width, width))


def llama(tied=True, **settings):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=1100, tie_word_embeddings=tied, **sizes | settings)
    return transformers.LlamaForCausalLM(config).eval()


def gpt2():
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=1100, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def flux(layers=1):
    from diffusers import FluxTransformer2DModel

    sizes = {"in_channels": 64, "joint_attention_dim": 64, "pooled_projection_dim": 64, "axes_dims_rope": (8, 12, 12)}
    return FluxTransformer2DModel(
        num_layers=layers, num_single_layers=layers, attention_head_dim=32, num_attention_heads=2, **sizes
    ).eval()


def flux_inputs():
    return *torch.randn(2, 1, 4, 64), torch.randn(1, 64), torch.ones(1), *torch.zeros(2, 4, 3)


def lumina():
    from diffusers import Lumina2Transformer2DModel

    heads = {"num_attention_heads": 2, "num_kv_heads": 1, "axes_dim_rope": (8, 12, 12), "axes_lens": (32, 32, 32)}
    sizes = {"hidden_size": 64, "multiple_of": 64, "cap_feat_dim": 64, "num_layers": 2, "num_refiner_layers": 1}
    return Lumina2Transformer2DModel(**heads, **sizes).eval()


def lumina_inputs():
    return torch.randn(1, 16, 4, 4), torch.rand(1), torch.randn(1, 5, 64), torch.ones(1, 5, dtype=torch.bool)


def on_meta(make):
    with torch.device("meta"):
        return make()


def unfilled(make, dtype):
    """Emitting reads no weights, so large ones need no values."""
    return on_meta(make).to(dtype).to_empty(device="cpu")


def with_outliers(model):
    """Gives each norm a few large gains, as trained transformers have."""
    for name, parameter in model.named_parameters():
        if "norm" in name and name.endswith("weight"):
            parameter.data[::17] *= 40
    return model


def logits(model):
    return Layers(lambda m, ids: m.inner(ids, use_cache=False).logits, inner=model)


def qwen_image(layers=2):
    """No mesh divides its 15 outputs, and its 201 text inputs need padding."""
    from diffusers import QwenImageTransformer2DModel

    sizes = {"in_channels": 64, "out_channels": 15, "patch_size": 1, "joint_attention_dim": 201}
    heads = {"attention_head_dim": 64, "num_attention_heads": 2, "axes_dims_rope": (16, 24, 24)}
    return QwenImageTransformer2DModel(num_layers=layers, **sizes, **heads).eval()


def qwen_image_inputs():
    inputs = {"hidden_states": torch.randn(1, 16, 64), "encoder_hidden_states": torch.randn(1, 5, 201)}
    return inputs | {"timestep": torch.rand(1), "img_shapes": [[(1, 4, 4)]], "return_dict": False}


def residual_block(width=64):
    def forward(m, x):
        return (x + m.norms[1](m.second(m.norms[0](m.first(x)).relu()))).relu()

    norms = nn.ModuleList(trained(nn.BatchNorm2d(width)) for _ in range(2))
    for norm in norms:
        norm.running_mean.normal_(0, 0.3), norm.running_var.uniform_(0.5, 2)
    first, second = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.Conv2d(width, width, 3, padding=2, dilation=2)
    return Layers(forward, first=first, second=second, norms=norms).eval()


def mixture(kind="Mixtral", **settings):
    """transformers' own, with one block."""
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 72, "num_hidden_layers": 1, "num_local_experts": 5}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "num_experts_per_tok": 2}
    model = getattr(transformers, f"{kind}ForCausalLM")
    return model(model.config_class(vocab_size=100, **sizes | heads | settings)).eval()


def mixed_layers():
    """Each layout that is not a matrix, with odd sizes. It takes [batch, 64]."""
    mixtral, flipped = mixture().model.layers[0].mlp.experts, mixture("GptOss").model.layers[0].mlp.experts
    for stack in (*mixtral.parameters(), *flipped.parameters()):
        nn.init.normal_(stack, std=0.15)

    def convolve(m, x):
        return m.patches(m.filters(x[..., None] * x.new_tensor([1, -1, 2, 0.5])).relu()).sum(2)

    def route(m, x):
        ids = torch.arange(2 * len(x), device=x.device).view(-1, 2) % 5
        return m.second(m.first(x, ids, x.new_ones(ids.shape)) + x, ids, x.new_ones(ids.shape)) + x

    convolutions = Layers(convolve, filters=nn.Conv1d(64, 70, 3, padding=1), patches=nn.Conv1d(70, 64, 2, 2))
    return nn.Sequential(convolutions, Layers(route, first=mixtral, second=flipped))
