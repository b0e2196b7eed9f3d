from tools.fuzz_reader import fuzz


def test_a_short_run_of_the_readers_fuzzer():
    for seed in range(600):
        fuzz(seed)
