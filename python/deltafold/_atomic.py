"""Changes that happen whole or not at all."""

import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path


def finish(steps: Sequence[Callable[[], object]]) -> None:
    """Runs all the steps, and only then passes on an interruption such as Ctrl-C.

    A step must be safe to repeat. One that raises an error twice ends the work.
    """
    done, failed_step = 0, None
    interruption: BaseException | None = None
    while done < len(steps):
        try:
            while done < len(steps):
                steps[done]()
                done += 1
        except BaseException as error:
            if isinstance(error, Exception) and failed_step == done:
                raise
            interruption, failed_step = error, done
    if interruption is not None:
        raise interruption


def _empty(folder: Path, keep: Path) -> None:
    for file in folder.iterdir():
        if file != keep:
            file.unlink()


@contextmanager
def _scratch_folder(target: Path) -> Iterator[Path]:
    """An empty folder beside `target`, for one writer at a time.

    Its name is fixed, so the next writer clears what a killed one left.
    """
    name = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    folder = target.with_name(f".deltafold-{name}")
    lock_path = folder / "lock"
    while True:
        # The writer before may remove the folder at any moment, even inside `exist_ok`'s check.
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
        if folder.is_symlink():  # What it points to is not ours to empty.
            raise OSError(errno.ENOTDIR, "A link is in the scratch folder's place", str(folder))
        try:
            lock = lock_path.open("w")
        except FileNotFoundError:
            continue
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if os.fstat(lock.fileno()).st_nlink == 0:
                continue
            try:
                _empty(folder, lock_path)
                yield folder
            finally:
                _empty(folder, lock_path)
                lock_path.unlink()
                with suppress(OSError):  # The next writer may be in it already.
                    folder.rmdir()
            return


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a path to write, whose file then replaces `path` in one step.

    A symbolic link is followed, and an existing file's mode and owner are kept.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    with _scratch_folder(target) as folder:
        draft = folder / "draft"
        yield draft
        _flush(draft)
        model = target if target.exists() else folder / "lock"  # which has a new file's mode
        for owner in ((-1, model.stat().st_gid), (model.stat().st_uid, -1)):
            with suppress(PermissionError):
                os.chown(draft, *owner)
        shutil.copymode(model, draft)
        draft.replace(target)
    _flush(target.parent)
