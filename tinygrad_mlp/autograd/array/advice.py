"""What to write in place of a SciPy function that makes arrays of its arguments."""

import inspect
import sys
from types import FrameType

_GENERAL = (
    "Write a @ x for a.dot(x), np.stack for np.array([...]), and np.zeros_like(x) for an array to fill; "
    "wrap other code in custom_op. "
)
_STANDARDISED = ", with z = (x - loc) / scale"
_SPELLINGS = {
    **{f"special.{name}": f"tm.{name}" for name in ("softmax", "log_softmax", "logsumexp", "polygamma")},
    **{f"linalg.{name}": f"tm.{name}" for name in ("solve_triangular", "cho_solve", "expm")},
    **{
        f"linalg.{name}": f"np.linalg.{name}"
        for name in ("solve", "inv", "det", "norm", "eigh", "eigvalsh", "svd", "svdvals", "pinv", "lstsq")
    },
    "linalg.qr": "np.linalg.qr(a, 'complete'), or np.linalg.qr(a) for the economic mode",
    "linalg.cholesky": "np.linalg.cholesky(a, upper=True), or np.linalg.cholesky(a) for the lower factor",
    "linalg.cho_factor": "(np.linalg.cholesky(a), True), and pass that to tm.cho_solve",
    "linalg.lu_factor": "np.linalg.solve",
    "linalg.lu_solve": "np.linalg.solve",
    "linalg.eig": "np.linalg.eigh, if the matrix is symmetric",
    "linalg.sqrtm": "(v * np.sqrt(w)) @ v.T, with w, v = np.linalg.eigh(a), if the matrix is symmetric",
    "linalg.logm": "(v * np.log(w)) @ v.T, with w, v = np.linalg.eigh(a), if the matrix is symmetric",
    "linalg.block_diag": "np.block",
    "special.sinc": "np.sinc",
    "special.factorial": "scipy.special.gamma(n + 1)",
    "special.multigammaln": "a sum of scipy.special.gammaln",
    "integrate.trapezoid": "np.trapezoid",
    "integrate.cumulative_trapezoid": "np.cumsum(np.diff(x) * (y[1:] + y[:-1]) / 2)",
    "integrate.odeint": "the solver's step yourself, and run it with tm.scan",
    "integrate.solve_ivp": "the solver's step yourself, and run it with tm.scan",
    "interpolate.interp1d": "np.interp",
    "signal.convolve": "np.convolve",
    "signal.correlate": "np.correlate",
    **{f"sparse.coo_{kind}.dot": "a @ x" for kind in ("array", "matrix")},
    "sparse.spsolve": "np.linalg.solve(a.toarray(), b)",
    "spatial.cdist": "np.linalg.norm(a[:, None] - b, axis=-1)",
    "stats.entropy": "scipy.special.entr(p).sum(), or scipy.special.rel_entr(p, q).sum()",
    "stats.norm.cdf": f"scipy.special.ndtr(z){_STANDARDISED}",
    "stats.norm.sf": f"scipy.special.ndtr(-z){_STANDARDISED}",
    "stats.norm.logcdf": f"scipy.special.log_ndtr(z){_STANDARDISED}",
    "stats.norm.logsf": f"scipy.special.log_ndtr(-z){_STANDARDISED}",
    "stats.norm.ppf": "loc + scale * scipy.special.ndtri(q)",
    "stats.norm.pdf": f"np.exp(-z**2 / 2) / (scale * np.sqrt(2 * np.pi)){_STANDARDISED}",
    "stats.norm.logpdf": f"-z**2 / 2 - np.log(scale * np.sqrt(2 * np.pi)){_STANDARDISED}",
}


def instead_of_converting(frame: FrameType) -> str:
    """The way out for the code in `frame`, which wants an array of a recorded Tensor."""
    entry = None
    while frame.f_globals.get("__name__", "").startswith(("scipy.", "numpy.")) and frame.f_back:
        entry, frame = frame if frame.f_globals["__name__"].startswith("scipy.") else entry, frame.f_back
    if entry is None:
        return _GENERAL
    name = _public_name(entry)
    if name in _SPELLINGS:
        return f"scipy.{name} takes only arrays: write {_SPELLINGS[name]}. "
    return f"scipy.{name} takes only arrays: spell it with NumPy and scipy.special, or wrap it in custom_op. "


def _public_name(frame: FrameType) -> str:
    """Such as `linalg.expm` or `stats.norm.cdf`, also where the frame is that of a decorator."""
    module, name, found = frame.f_globals["__name__"], frame.f_code.co_name, frame.f_locals
    for wrapped in filter(inspect.isfunction, map(found.get, frame.f_code.co_freevars)):
        package = sys.modules[".".join(wrapped.__module__.split(".")[:2])]
        if package.__name__.startswith("scipy.") and hasattr(package, wrapped.__name__):
            module, name = wrapped.__module__, wrapped.__name__
    if "self" in found:
        owner = type(getattr(found["self"], "dist", found["self"])).__name__.removesuffix("_gen")
        name = owner if name.startswith("__") else f"{owner}.{name}"
    return f"{module.split('.')[1]}.{name}"
