"""Caches of the graph front end's matches, for tests that trace the same few layers many times."""

import hashlib
import pickle

from filelock import FileLock

_matches = {}


def match_layer_cached(scope):
    """Replace `fusion.match_layer`. A declined scope raises, and so is not cached."""
    from moe_compile.passes.graph.matcher import match_layer  # conftest.py imports this before it sets the environment

    key = scope.get_signature()
    if key not in _matches:
        _matches[key] = match_layer(scope)
    return _matches[key]


def match_layer_shared(cache_directory, scope):
    """Like `match_layer_cached`, for the forks of one process: one computes a match while the others wait for it."""
    path = cache_directory / hashlib.sha256(repr(scope.get_signature()).encode()).hexdigest()
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.write_bytes(pickle.dumps(match_layer_cached(scope)))
        return pickle.loads(path.read_bytes())
