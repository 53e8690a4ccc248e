// Barriers, warp collectives and atomics.
#pragma once

namespace emu {

inline unsigned lane() {
    return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize;
}

// A source outside the caller's group of `width` lanes means the caller itself.
template <typename T> T shuffle(WarpOperation kind, unsigned mask, T value, int source, int width) {
    static_assert(sizeof(T) <= 8, "a shuffle moves at most 64 bits");
    int first = lane() / width * width;
    bool below = source < first && kind != WarpOperation::shuffle_xor;
    if (below || source >= first + width) source = lane();
    unsigned long long bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = emu_warp(kind, mask, bits, source);
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Fibers switch only at barriers and collectives, so nothing comes between the load and the store.
template <typename T, typename Update> T atomic(T* address, Update update) {
    T old;
    emu_atomic_load(address, &old, sizeof old);
    T updated = update(old);
    emu_atomic_store(address, &updated, sizeof updated);
    return old;
}

// Keeps an argument out of template deduction, so that it converts to the pointer's type.
template <typename T> using Same = std::enable_if_t<true, T>;

}  // namespace emu

inline void __syncthreads(int line = __builtin_LINE()) { emu_barrier(line, false); }
inline int __syncthreads_count(int p, int line = __builtin_LINE()) { return emu_barrier(line, p); }
inline int __syncthreads_or(int p, int line = __builtin_LINE()) { return emu_barrier(line, p) > 0; }
inline int __syncthreads_and(int p, int line = __builtin_LINE()) { return !emu_barrier(line, !p); }
inline void __syncwarp(unsigned mask = ~0u) { emu_warp(WarpOperation::sync, mask, 0, 0); }
inline void __threadfence() { emu_fence(); }

inline unsigned __ballot_sync(unsigned mask, int predicate) {
    return emu_warp(WarpOperation::vote, mask, predicate != 0, 0);
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return __ballot_sync(mask, !predicate) == 0; }

template <typename T> T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
    source = emu::lane() / width * width + (source & (width - 1));
    return emu::shuffle(WarpOperation::shuffle_index, mask, value, source, width);
}
template <typename T> T __shfl_up_sync(unsigned mask, T value, int delta, int width = warpSize) {
    return emu::shuffle(WarpOperation::shuffle_up, mask, value, emu::lane() - delta, width);
}
template <typename T> T __shfl_down_sync(unsigned mask, T value, int delta, int width = warpSize) {
    return emu::shuffle(WarpOperation::shuffle_down, mask, value, emu::lane() + delta, width);
}
template <typename T> T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize) {
    return emu::shuffle(WarpOperation::shuffle_xor, mask, value, emu::lane() ^ bits, width);
}

#define EMU_ATOMIC(name, result)                                          \
    template <typename T> T name(T* address, emu::Same<T> value) {        \
        return emu::atomic(address, [=](T old) -> T { return result; });  \
    }
EMU_ATOMIC(atomicAdd, old + value)
EMU_ATOMIC(atomicSub, old - value)
EMU_ATOMIC(atomicExch, value)
EMU_ATOMIC(atomicMin, min(old, value))
EMU_ATOMIC(atomicMax, max(old, value))
EMU_ATOMIC(atomicAnd, old & value)
EMU_ATOMIC(atomicOr, old | value)
EMU_ATOMIC(atomicXor, old ^ value)
EMU_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
EMU_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)

template <typename T> T atomicCAS(T* address, emu::Same<T> expected, emu::Same<T> value) {
    return emu::atomic(address, [=](T old) { return old == expected ? value : old; });
}
