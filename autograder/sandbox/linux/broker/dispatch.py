"""Hands each waiting system call to its handler, and answers it."""

import contextlib
import errno
from collections.abc import Callable

from autograder.sandbox.jobs import Job
from autograder.sandbox.linux.broker.file_calls import FileCalls
from autograder.sandbox.linux.broker.process_calls import ProcessCalls
from autograder.sandbox.linux.broker.request import Request
from autograder.sandbox.linux.broker.socket_calls import SocketCalls
from autograder.sandbox.scratch import Scratch

# Returns the call's result, or None to let the kernel go on. An OSError makes the call fail.
Handler = Callable[[Request], int | None]


class Broker:
    def __init__(self, listener: int, job: Job, scratch: Scratch) -> None:
        self.listener = listener
        files, sockets = FileCalls(scratch), SocketCalls(scratch, allow_tcp=job.distributed)
        processes = ProcessCalls(job.limits)
        handlers: dict[str, Handler] = {
            "open openat": files.open,
            "unlink unlinkat": files.unlink,
            "link linkat": files.link,
            "rename renameat renameat2": files.rename,
            "utimensat": files.set_times,
            "socket": sockets.new,
            "bind": sockets.bind,
            "connect": sockets.connect,
            "clone clone3 fork vfork": processes.start,
            "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo": processes.act_on,
            "prlimit64 sched_setaffinity sched_setparam": processes.act_on,
            "sched_setscheduler sched_setattr": processes.act_on,
        }
        self._handlers = {name: each for names, each in handlers.items() for name in names.split()}

    def answer_one(self) -> None:
        """Raises `LimitPassed` if the call would take the job past a limit."""
        # This error means that the caller has been killed or interrupted in the meantime.
        with contextlib.suppress(FileNotFoundError):
            request = Request.receive(self.listener)
            try:
                result = self._handlers[request.name](request)
            except OSError as error:
                request.fail(error.errno or errno.ETIMEDOUT)
            else:
                request.answer(result)
