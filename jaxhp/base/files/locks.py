"""Locks on files, which the system drops when their holder dies."""

import errno
import fcntl
from typing import IO

_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS)  # NFS with no lock daemon, Lustre without `flock`


def lock(file: IO[bytes] | int, *, shared: bool = False, wait: bool = False) -> bool:
    """Locks `file` until it is closed. On NFS it must be open for writing, or for reading if the lock is `shared`.

    Returns:
      False if its filesystem has no locks.

    Raises:
      BlockingIOError: another holds the lock, and `wait` is off.
    """
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True
