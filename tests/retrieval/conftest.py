import pytest


@pytest.fixture(autouse=True)
def one_faiss_thread(request):
    """On a busy machine, OpenMP's threads spend most of a small search waiting for each other."""
    if not request.node.get_closest_marker("main_env"):
        yield
        return
    import faiss

    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    yield
    faiss.omp_set_num_threads(threads)
