import threading

from safety.processes import run_python

from poolkit.system.finalisers import Finaliser


def test_every_action_runs_once_however_many_objects_go_together():
    done = []
    objects = [Finaliser(lambda number=number: done.append(number)) for number in range(1000)]
    assert not done
    objects.clear()
    assert sorted(done) == list(range(1000))


def test_another_thread_does_not_wait_for_the_main_one():
    done = []
    thread = threading.Thread(target=lambda: Finaliser(lambda: done.append(threading.get_ident())))
    thread.start()
    thread.join()
    assert done == [thread.ident]


def test_no_ctrl_c_is_lost_as_results_are_discarded():
    script = """
        import _thread, operator, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        heard = 0
        for _ in range(20):
            results = [pk.max_pool(np.ones((4, 512, 512)), (2, 2))]
            try:
                # With no bytecode between the two, the signal is pending as the result goes.
                list(map(operator.call, (_thread.interrupt_main, results.clear)))
            except KeyboardInterrupt:
                heard += 1
        print(heard, pk.release_memory() > 0)
    """
    assert run_python(script) == "20 True"


def test_ctrl_c_within_an_action_reaches_the_program_whichever_thread_imported_poolkit():
    script = """
        import signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        importer = threading.Thread(target=__import__, args=["poolkit"])
        importer.start()
        importer.join()
        from poolkit.system.finalisers import Finaliser
        try:
            Finaliser(lambda: signal.raise_signal(signal.SIGINT))
            time.sleep(0)
        except KeyboardInterrupt:
            print("stopped")
        kept = Finaliser(lambda: print("not at exit"))
    """
    assert run_python(script, prelude="") == "stopped"
