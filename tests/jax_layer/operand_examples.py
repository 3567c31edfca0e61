"""A call of each function of `jax.lax`, `jax.nn` and `jax.scipy`. Its NumPy arrays of floats are to become Params."""

import importlib
import inspect
import pkgutil

import jax
import jax.numpy as jnp
import jax.scipy
import numpy as np
from jax import lax

A = np.array([[0.9, 0.2], [0.2, 0.6]], np.float32)  # symmetric, positive definite, and inside most domains
B = np.array([[0.7, 0.3], [0.4, 0.8]], np.float32)
V = np.array([0.3, 0.7], np.float32)
IMAGE, KERNEL = np.resize(B, (1, 2, 3)), np.resize(A, (2, 2, 2))
STACK = np.resize(B, (5, 2))  # for the functions that slice it, so its mask is the same in each row
IDS, COUNTS = np.array([[1], [0]]), np.array([1, 2])

MODULES = [lax, lax.linalg, jax.nn] + [
    importlib.import_module(module.name) for module in pkgutil.walk_packages(jax.scipy.__path__, "jax.scipy.")
]

# The other required parameters get A, B, A, ...
BY_PARAMETER = {
    "axes": (0,),
    "axis": 0,
    "axis_name": "batch",
    "dimension": 0,
    "dimensions": (0,),
    "index": 1,
    "index_dtype": jnp.int32,
    "new_dtype": jnp.float32,
    "order": 1,
    "padding": "SAME",
    "permutation": (1, 0),
    "start_index": 1,
    "start_indices": (1, 0),
}
_SCATTER = lax.ScatterDimensionNumbers((1,), (0,), (0,))
_CONTRACT = (((1,), (0,)), ((), ()))
_CONVOLUTION = (IMAGE, KERNEL, (1,), "SAME")


def _each(names, *arguments):
    return dict.fromkeys(names.split(), arguments)


BY_FUNCTION = {
    "lax": {
        **_each("approx_max_k approx_min_k top_k broadcast_to_rank collapse", A, 1),
        **_each("conv conv_general_dilated", *_CONVOLUTION),
        **_each("dot_general", A, B, _CONTRACT),
        **_each("scatter scatter_add scatter_max scatter_min scatter_mul scatter_sub", A, IDS, B, _SCATTER),
        **_each("fma fmuladd", A, B, V[None]),
        **_each("real imag", A + 1j * B),
        "all_to_all": (A[:1], "batch", 0, 0),
        "associative_scan": (jnp.multiply, STACK),
        "block_slice": (A, (1, 2), (1, 0)),
        "block_update": (A, B[:1], (1, 0)),
        "broadcast": (A, (2,)),
        "broadcast_in_dim": (A, (2, 2), (0, 1)),
        "concatenate": ([A, B], 0),
        "cond": (True, jnp.sin, jnp.cos, A),
        "conv_general_dilated_local": (IMAGE, np.resize(A, (2, 4, 3)), (1,), "SAME", (2,)),
        "conv_general_dilated_patches": (IMAGE, (2,), (1,), "SAME"),
        "conv_transpose": (IMAGE.transpose(0, 2, 1), KERNEL, (1,), "SAME"),
        "conv_with_general_padding": (IMAGE, KERNEL, (1,), [(0, 1)], None, None),
        "dynamic_slice": (A, (1, 0), (1, 2)),
        "dynamic_slice_in_dim": (A, 1, 1),
        "dynamic_update_index_in_dim": (A, V, 1, 0),
        "dynamic_update_slice": (A, B[:1], (1, 0)),
        "dynamic_update_slice_in_dim": (A, B[:1], 1, 0),
        "fft": (A, "RFFT", (2,)),
        "full": ((2,), V[0, ...]),
        "full_like": (A, V[0, ...]),
        "gather": (A, IDS, lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 2)),
        "index_take": (A, (COUNTS - 1,), (0,)),
        "integer_pow": (A, 1),
        "map": (jnp.sin, STACK),
        "pad": (A, V[0, ...], [(1, 0, 0), (0, 0, 1)]),
        "polygamma": (jnp.ones((2, 2)), A),
        "polynomial": (A, [1.0, 2.0]),
        "ppermute": (A, "batch", [(0, 0)]),
        "pshuffle": (A, "batch", [0]),
        "psum_scatter": (A[:1], "batch"),
        "pswapaxes": (A[:1], "batch", 0),
        "ragged_dot": (A, KERNEL, np.array([1, 1])),
        "ragged_dot_general": (
            A,
            KERNEL,
            np.array([1, 1]),
            lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [0], [0]),
        ),
        "random_gamma_grad": (A, B),
        "reduce": (A, 0.0, lax.add, (0,)),
        "reduce_precision": (A, 8, 23),
        "reduce_window": (A, 0.0, lax.add, (1, 2)),
        "reshape": (A, (2, 2)),
        "scan": (lambda total, row: (total + jnp.sum(row), None), 0.0, STACK),
        "scatter_apply": (V, IDS, jnp.sin, lax.ScatterDimensionNumbers((), (0,), (0,)), {"update_shape": (2,)}),
        "select": (A > 0.5, A, B),
        "select_n": (A > 0.5, A, B),
        "slice": (A, (0, 0), (2, 2)),
        "slice_in_dim": (A, 0, 2),
        "split": (A, (1, 1)),
        "squeeze": (A, ()),
        "stack": ([A, B],),
        "switch": (1, [jnp.sin, jnp.cos], A),
        "tile": (A, (1, 1)),
        "transpose": (A, (0, 1)),
        "with_sharding_constraint": (A, jnp.zeros(()).sharding),
    },
    "lax.linalg": {
        **_each("cholesky_update householder_product", A, V),
        "ormqr": (A, V, B),
        "tridiagonal_solve": (V, V + 2, V[::-1], A),
    },
    "nn": {
        "dot_product_attention": (KERNEL, KERNEL.T, KERNEL[::-1]),
        "scaled_dot_general": (A, B, _CONTRACT),
    },
    "scipy.linalg": {
        "block_diag": (A, B),
        "cho_solve": ((A, False), B),
        "convolution_matrix": (V, 2),
        "eigh_tridiagonal": (V, V[:1], {"eigvals_only": True}),
        "funm": (A, jnp.sin),
        "leslie": (V, V[:1]),
        "lu_solve": ((A, COUNTS - 1), B),
        "rsf2csf": (np.array([[0.9, 0.7], [-0.4, 0.6]], np.float32), B),  # a real Schur block has complex eigenvalues
    },
    "scipy.ndimage": {"map_coordinates": (A, [V, V[::-1]], 1)},
    "scipy.optimize": {"minimize": (lambda x: jnp.sum((x - 1) ** 2), V, {"method": "BFGS"})},
    "scipy.signal": {
        **_each("stft welch", np.resize(B, 8), {"nperseg": 4}),
        "csd": (np.resize(A, 8), np.resize(B, 8), {"nperseg": 4}),
        "istft": (np.resize(B, (3, 3)),),
    },
    "scipy.sparse.linalg": _each("bicgstab cg gmres", A, V),
    "scipy.special": {
        **_each("expn jn kn yn polygamma", 1, A),
        "bessel_jn": (A, {"v": 1, "n_iter": 10}),
        "gammasgn": (A - 0.89 + B / 100,),
        "iv": (1, A),
        "multigammaln": (A, 1),
        "ndtri_exp": (-A,),
        "sph_harm_y": (COUNTS, COUNTS - 1, V, V[::-1], {"n_max": 2}),
        "zeta": (A + 1, B),
    },
    "scipy.stats": {"mode": (np.resize(B, (3, 2)),)},
    "scipy.stats.bernoulli": _each("logpmf pmf", COUNTS - 1, V[::-1] / 2),
    "scipy.stats.betabinom": _each("logpmf pmf", COUNTS, 3, A, B),
    "scipy.stats.binom": _each("logpmf pmf", COUNTS, 3, A),
    "scipy.stats.dirichlet": _each("logpdf pdf", V, V + 1),
    "scipy.stats.geom": _each("logpmf pmf", COUNTS, A),
    "scipy.stats.multinomial": _each("logpmf pmf", COUNTS, 3, V),
    "scipy.stats.multivariate_normal": _each("logpdf pdf", V, V[::-1], A),
    "scipy.stats.nbinom": _each("logpmf pmf", COUNTS, 3, A),
    "scipy.stats.pareto": _each("cdf logcdf logpdf logsf pdf sf", A + 1, B),
    "scipy.stats.poisson": _each("cdf logpmf pmf", COUNTS, A),
    "scipy.stats.truncnorm": _each("cdf isf logcdf logpdf logsf pdf ppf sf", A, B / 4, B + 1),
    "scipy.stats.uniform": _each("logpdf pdf", A, -B, A + 2),
}

# These take any pytree, so to them a Param is a container, which does not match an array in their other arguments.
TAKE_PYTREES = {"lax.reduce", "lax.reduce_window", "scipy.optimize.minimize"} | {
    f"scipy.sparse.linalg.{name}" for name in ("cg", "gmres", "bicgstab")
}

# These take no array of floats, take it only as an opaque carry, or do not run on a CPU.
LEFT_OUT = set(
    """
    ConvGeneralDilatedDimensionNumbers DotDimensionNumbers PrecisionLike precv psend
    after_all axis_index axis_size bitwise_and bitwise_not bitwise_or bitwise_xor broadcast_shapes
    broadcasted_iota clz composite conv_dimension_numbers conv_general_permutations conv_general_shape_tuple
    conv_shape_tuple conv_transpose_shape_tuple create_token custom_linear_solve custom_root dce_sink dtype empty
    dot_general_ext fori_loop iota mulhi nd_loop padtype_to_pads
    pbroadcast pcast platform_dependent population_count psum_scatter_start
    ragged_all_to_all reduce_and reduce_or reduce_window_shape_tuple reduce_xor rng_bit_generator rng_uniform
    shape_as_value shift_left shift_right_arithmetic shift_right_logical while_loop lu_pivots_to_permutation
    get_scaled_dot_general_config one_hot scaled_matmul dft hadamard helmert hilbert invhilbert invpascal pascal
    """.split()  # noqa: SIM905
)


def calls():
    """`{name: (function, arguments, keywords)}`."""
    found = {}
    for module in MODULES:
        prefix = module.__name__.removeprefix("jax.")
        for name, function in inspect.getmembers(module, callable):
            if name.startswith("_") or inspect.isclass(function) or name in LEFT_OUT:
                continue
            arguments = BY_FUNCTION.get(prefix, {}).get(name) or _by_parameter(function)
            if (prefix, name) != ("scipy.special", "bernoulli"):  # it takes a count
                has_keywords = isinstance(arguments[-1], dict)
                found[f"{prefix}.{name}"] = (
                    function,
                    arguments[: -1 if has_keywords else None],
                    arguments[-1] if has_keywords else {},
                )
    return found


def _by_parameter(function):
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return tuple(BY_PARAMETER.get(name, (A, B)[i % 2]) for i, name in enumerate(names)) or (A,)
