import pytest
from host_jobs import Interleaved, Job, Tasks, start_fork_server


@pytest.fixture(scope="session")
def two_hosts():
    """2 processes of 2 devices each."""
    yield (job := Job(2, 2))
    job.close()


@pytest.fixture(scope="session")
def three_hosts():
    """3 processes of 1 device each."""
    yield (job := Job(3, 1))
    job.close()


@pytest.fixture(scope="session")
def interleaved_hosts(two_hosts):
    """The processes of `two_hosts`, with their devices mixed in the mesh as a pod's chips are."""
    return Interleaved(two_hosts)


@pytest.fixture(params=["two_hosts", "three_hosts", "interleaved_hosts"])
def hosts(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def fork_server():
    with start_fork_server() as server:
        yield server


@pytest.fixture
def start_tasks(fork_server, tmp_path):
    started = []

    def start(*args, **kwargs):
        started.append(Tasks(fork_server, tmp_path / str(len(started)), *args, **kwargs))
        return started[-1]

    yield start
    for tasks in started:
        tasks.close()
