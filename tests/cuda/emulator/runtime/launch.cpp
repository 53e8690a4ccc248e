// Starts a launch, and turns whatever goes wrong in it into a message for Python.
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/time.h>

#include <cfenv>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <iterator>

#include "runtime.h"

namespace {

Launch* launch;
sigjmp_buf abandon;
pthread_t launching_thread;

void on_signal(int signal) {
    if (signal != SIGVTALRM)
        fault(nullptr, "%s: a stack overflow, or a bad address given to a library function",
              strsignal(signal));
    if (pthread_equal(pthread_self(), launching_thread))
        fault(nullptr, "still running after %d ms: an endless loop, or a wait for another block",
              launch->time_limit_ms);
    pthread_kill(launching_thread, signal);  // the timer interrupts any thread of the process
}

// While it lives, a crash or a hang ends the launch and not the process.
class SignalNet {
public:
    explicit SignalNet(int time_limit_ms) {
        static char memory[1 << 17];  // the handler cannot run on a stack that has overflowed
        stack_t stack = {memory, 0, sizeof memory};
        sigaltstack(&stack, &previous_stack);
        struct sigaction action = {};
        action.sa_handler = on_signal;
        action.sa_flags = SA_ONSTACK | SA_NODEFER | SA_RESTART;
        for (size_t i = 0; i < std::size(signals); ++i)
            sigaction(signals[i], &action, &previous[i]);
        set_timer(time_limit_ms);
    }

    ~SignalNet() {
        set_timer(0);
        for (size_t i = 0; i < std::size(signals); ++i)
            sigaction(signals[i], &previous[i], nullptr);
        sigaltstack(&previous_stack, nullptr);
    }

private:
    static void set_timer(int ms) {
        itimerval timer = {{}, {ms / 1000, ms % 1000 * 1000}};
        setitimer(ITIMER_VIRTUAL, &timer, nullptr);
    }

    static constexpr int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGVTALRM};
    struct sigaction previous[std::size(signals)];
    stack_t previous_stack;
};

void flush_subnormals() {
#if defined(__x86_64__)
    constexpr unsigned results = 1 << 15, operands = 1 << 6;
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | results | operands);
#elif defined(__aarch64__)
    __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#endif
}

}  // namespace

void fault(const void* instruction, const char* format, ...) {
    int length = snprintf(launch->fault, sizeof launch->fault,
                          "block (%u, %u, %u), thread (%u, %u, %u): ", blockIdx.x, blockIdx.y,
                          blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z);
    va_list values;
    va_start(values, format);
    vsnprintf(launch->fault + length, sizeof launch->fault - length, format, values);
    va_end(values);
    // One byte back from a return address is inside the call.
    if (instruction) launch->fault_offset = uintptr_t(instruction) - 1 - kernel_base;
    siglongjmp(abandon, 1);
}

EXPORT void emu_launch(Launch* requested) {
    launch = requested;
    launching_thread = pthread_self();
    std::fenv_t environment;
    std::fegetenv(&environment);
    begin_checks(*launch);
    {
        SignalNet net(launch->time_limit_ms);
        if (sigsetjmp(abandon, false) == 0) {
            if (launch->flush_subnormals) flush_subnormals();
            run_grid(*launch);
        }
    }
    end_checks();
    std::fesetenv(&environment);
}

void emu_trap() { fault(__builtin_return_address(0), "__trap() was called"); }

// The kernel is built with parts of -fsanitize=undefined, whose checks end up here.
EXPORT void __ubsan_handle_type_mismatch_v1(const void*, uintptr_t address) {
    fault(__builtin_return_address(0), "misaligned access: the address is only %d-byte aligned",
          1 << __builtin_ctzl(address));
}

EXPORT void __ubsan_handle_out_of_bounds(const void*, long index) {
    fault(__builtin_return_address(0), "out of bounds: index %d of a fixed-size array", int(index));
}

EXPORT void __ubsan_handle_divrem_overflow() {
    fault(__builtin_return_address(0), "integer division by zero");
}
