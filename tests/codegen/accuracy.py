"""Arguments that strain the elementary functions, and the error of a result in ulps."""

import mpmath
import numpy as np
import torch

BINARY = {"pow", "atan2", "hypot", "fmod", "nextafter"}
# NumPy has no long double form of these.
BY_MPMATH = {"erf": mpmath.erf, "erfc": mpmath.erfc, "lgamma": lambda x: mpmath.loggamma(x).real}


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 1, 2, 3, 1 / info.eps, info.max]
    sizes += [np.log(info.max), np.log(info.max) + np.log(2), np.log(info.smallest_subnormal)]
    sizes = np.array([*sizes, 2 / info.eps, np.inf, np.nan], dtype)
    with np.errstate(over="ignore"):
        sizes = np.concatenate([sizes, np.nextafter(sizes, np.inf), np.nextafter(sizes, 0)])
    return np.concatenate([sizes, -sizes])


def _spread(dtype, count, random):
    info = np.finfo(dtype)
    near_one = 1 + random.normal(size=count) * 0.5 ** random.uniform(0, 53, count)
    parts = [
        random.uniform(-1, 1, count),
        random.uniform(-7, 7, count),
        random.uniform(-30, 30, count),
        random.uniform(-1.2, 1.2, count) * np.log(info.max),
        random.choice([-1, 1], count) * near_one,
        random.normal(size=count) * 2 ** random.uniform(-30, 30, count),
        np.round(2 ** random.uniform(0, 23, count)) * (np.pi / 2),
        random.integers(-40, 40, count),
        random.integers(0, 1000, count) * info.smallest_subnormal,
    ]
    anything = np.frombuffer(random.bytes(count * info.bits // 8), dtype)
    return np.concatenate([anything, *(part.astype(dtype) for part in parts)])


def arguments(name, dtype, count, seed=0):
    random = np.random.default_rng(seed)
    x = _spread(dtype, count, random)
    if name not in BINARY:
        return [np.concatenate([edges(dtype), x])]
    # These exponents take a power to anywhere in the range, however near 1 the base is.
    with np.errstate(all="ignore"):
        reach = random.uniform(-1.2, 1.1, len(x)) * np.log(np.finfo(dtype).max) / np.log(abs(x))
        y = np.concatenate([random.permutation(x), reach.astype(dtype)])
    grid = np.meshgrid(edges(dtype), edges(dtype))
    return [np.concatenate([grid[0].ravel(), x, x]), np.concatenate([grid[1].ravel(), y])]


def _sharpen(name, x, rough):
    result = rough.astype(np.longdouble)
    with mpmath.workprec(80):
        for index in np.flatnonzero((abs(x) < 30) & np.isfinite(rough) & (x != 0)):
            result[index] = np.longdouble(mpmath.nstr(BY_MPMATH[name](x[index]), 24))
    return result


def reference(name, *arrays):
    """The function in a wider type."""
    single = arrays[0].dtype == np.float32
    with np.errstate(all="ignore"):
        wide = [array.astype(np.float64 if single else np.longdouble) for array in arrays]
        if name == "sigmoid":
            return 1 / (1 + np.exp(-wide[0]))
        if name in BY_MPMATH:
            rough = getattr(torch, name)(torch.from_numpy(arrays[0]).double()).numpy()
            return rough if single else _sharpen(name, arrays[0], rough)
        return getattr(np, name)(*(arrays if name == "nextafter" else wide))


def ulps(found, exact):
    """Infinite where a NaN, an infinity or the sign of a zero is wrong."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(found.dtype)
        # Stepping down keeps the finer spacing for a value that rounds up to a power of two.
        error = abs(found - exact) / np.spacing(np.nextafter(abs(rounded), 0))
    error[np.isnan(error) | np.isinf(rounded) | (np.signbit(found) != np.signbit(rounded))] = np.inf
    error[(exact == 0) & (found != 0)] = np.inf
    error[(np.isnan(found) & np.isnan(exact)) | (np.isinf(found) & (found == rounded))] = 0
    return error
