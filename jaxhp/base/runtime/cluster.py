"""The processes of one run: agreeing on things, and never waiting for ever. In one process all of it is trivial.

JAX notices a dead peer, but not one that is stuck, and a peer that raises leaves the others waiting. So each process
watches its own progress, which stops when any peer's does, and listens for a peer's report of failure.
"""

import contextlib
import itertools
import json
import os
import threading
import time
import traceback
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import jax

from jaxhp.base.errors import InputError, Interrupted, RunError
from jaxhp.base.private import distributed_state
from jaxhp.base.terminal import complain

_TICK_SECONDS, _FOR_EVER_MS = 0.2, 2**31 - 1

_rounds = itertools.count()  # every process makes the same exchanges, in the same order
_watches = itertools.count()
_compiled: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()
_last_progress = time.monotonic()
_untimed_blocks = 0  # the `no_timeout` blocks that are open
_leaving = threading.Lock()


def size() -> int:
    return distributed_state().num_processes if jax.distributed.is_initialized() else 1


def rank() -> int:
    """This process's number, from 0. On a TPU pod it need not be `jax.process_index()`."""
    return distributed_state().process_id if jax.distributed.is_initialized() else 0


def leads() -> bool:
    """Whether this is the process that writes the run directory's own files, and to the terminal."""
    return rank() == 0


def require_all_joined() -> None:
    """Refuses a run whose devices belong to other processes than those that joined. It starts JAX's backend.

    A TPU pod finds its hosts by itself, and each of them would take itself for the leader.
    """
    if (found := jax.process_count()) != size():
        fix = "Add --distributed.auto on every host." if size() == 1 else "Start one process on each of their hosts."
        raise InputError(f"JAX's devices belong to {found} processes, but the run has {size()}. {fix}")


def progressed() -> None:
    """Restarts the clock that `watched` compares with its timeout."""
    global _last_progress
    _last_progress = time.monotonic()


def exchange(value: Any = None) -> list[Any]:
    """Waits for every process, and returns their values, which must fit JSON.

    The leader gathers the values and publishes the list, so N processes make 3N requests.
    """
    if size() == 1:
        return [value]
    client, number = distributed_state().client, next(_rounds)
    folder = f"jaxhp/exchange/{number}"
    if leads():
        theirs = [client.blocking_key_value_get(f"{folder}/{peer}", _FOR_EVER_MS) for peer in range(1, size())]
        values = f"[{','.join([json.dumps(value), *theirs])}]"
        client.key_value_set(f"{folder}/all", values)
        client.key_value_delete(f"jaxhp/exchange/{number - 1}")  # all have read it, or they would not be in this round
    else:
        client.key_value_set(f"{folder}/{rank()}", json.dumps(value))
        values = client.blocking_key_value_get(f"{folder}/all", _FOR_EVER_MS)
    progressed()
    return json.loads(values)


def later_barrier() -> Callable[[], None]:
    """An `exchange`, which returns a function that waits for every process again. Any thread may call that, once."""
    if size() == 1:
        return lambda: None
    name = f"jaxhp/barrier/{exchange(uuid.uuid4().hex)[0]}"
    return lambda: distributed_state().client.wait_at_barrier(name, _FOR_EVER_MS)


@contextmanager
def no_timeout() -> Iterator[None]:
    """Suspends the timeout for work of no known length, such as compiling. All processes enter and leave together."""
    global _untimed_blocks
    exchange()
    _untimed_blocks += 1
    try:
        yield
        exchange()
    finally:
        progressed()
        _untimed_blocks -= 1


def compiled(jitted: jax.stages.Wrapped, *args: Any) -> jax.stages.Compiled:
    """Compiles `jitted` for arguments like these, once, and waits for the others: a collective would not wait long."""
    leaves, structure = jax.tree.flatten(args)
    known, kinds = _compiled.setdefault(jitted, {}), (structure, *(getattr(leaf, "shape", ()) for leaf in leaves))
    if kinds not in known:
        with no_timeout():
            known[kinds] = jitted.lower(*args).compile()
    return known[kinds]


def call(jitted: jax.stages.Wrapped, *args: Any) -> Any:
    """Calls `jitted` once every process has compiled it."""
    return compiled(jitted, *args)(*args)


@contextmanager
def watched(timeout: float) -> Iterator[None]:
    """Ends all processes, without raising, if one fails or stalls inside the block. In one process it does nothing."""
    if size() == 1:
        yield
        return
    done, outcome = threading.Event(), f"jaxhp/outcome/{next(_watches)}"  # the key holds a failure, or null for none
    progressed()
    # Two threads, because a request to a stalled coordinator does not return.
    threads = [
        threading.Thread(target=_watch_clock, args=(outcome, done, timeout), daemon=True),
        threading.Thread(target=_listen, args=(outcome, done), daemon=True),
    ]
    for thread in threads:
        thread.start()
    try:
        yield
        exchange()
    except Interrupted:  # all have stopped at the same step
        exchange()
        raise
    except KeyboardInterrupt:
        _fail(outcome, 130, "interrupted during start-up.")
    except (InputError, RunError) as error:
        _fail(outcome, 2 if isinstance(error, InputError) else 1, str(error))
    except BaseException as error:
        traceback.print_exc()
        _fail(outcome, 1, repr(error))
    finally:
        _report(outcome, None)  # this frees the listener
        done.set()
        for thread in threads:
            thread.join()


def _watch_clock(outcome: str, done: threading.Event, timeout: float) -> None:
    grace = min(timeout / 10, 2)
    while not done.wait(_TICK_SECONDS):
        if not _untimed_blocks and time.monotonic() - _last_progress > timeout - grace - 2 * _TICK_SECONDS:
            message = f"no progress within {timeout:g} s (distributed.timeout): a process has stalled. Resume the run."
            # Untold, a peer that this exit frees would count its queued steps as progress, and wait again.
            threading.Thread(target=_fail, args=(outcome, 1, message), daemon=True).start()
            time.sleep(grace)
            if not _leaving.locked():  # the coordinator does not answer
                complain(message)
            os._exit(1)


def _listen(outcome: str, done: threading.Event) -> None:
    """Leaves one request with the coordinator, which answers it once any process reports the outcome."""
    while not done.is_set():
        try:
            failure = json.loads(distributed_state().client.blocking_key_value_get(outcome, _FOR_EVER_MS))
        except jax.errors.JaxRuntimeError:  # the request has expired, after 24 days, or the coordinator is gone
            done.wait(1)
            continue
        if failure:
            peer, status, message = failure
            _leave(status, message if peer == rank() else f"process {peer} failed: {message}")
        return


def _report(outcome: str, failure: tuple[int, int, str] | None) -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # a peer was first, or is gone
        distributed_state().client.key_value_set(outcome, json.dumps(failure))


def _fail(outcome: str, status: int, message: str) -> NoReturn:
    _report(outcome, (rank(), status, message))
    _leave(status, message)


def _leave(status: int, message: str) -> NoReturn:
    """Exits at once. In Python's orderly exit, JAX would wait for peers that are stuck in a collective."""
    with _leaving:
        complain(message)
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            distributed_state().client.wait_at_barrier("jaxhp/leaving", 2000)
        if leads():
            time.sleep(0.5)  # the others abort if their coordinator goes first
        os._exit(status)
