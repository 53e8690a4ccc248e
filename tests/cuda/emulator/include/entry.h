// Exports one kernel, with its parameter types, in a form that Python can read.
#pragma once

namespace emu {

// Mirrored in arguments.py. For a pointer, `kind` and `size` describe what it points to.
struct Parameter {
    char kind;  // NumPy's letter, or V for a struct, P for a pointer, v for void
    bool is_pointer;
    bool is_const;
    int size;
};

template <typename T> constexpr char kind_of() {
    if constexpr (std::is_enum_v<T>) return kind_of<std::underlying_type_t<T>>();
    if (std::is_void_v<T>) return 'v';
    if (std::is_pointer_v<T>) return 'P';
    if (std::is_same_v<T, bool>) return 'b';
    if (std::is_floating_point_v<T> || std::is_same_v<T, __half>) return 'f';
    if (std::is_integral_v<T>) return std::is_signed_v<T> ? 'i' : 'u';
    return 'V';
}

template <typename T> constexpr Parameter describe() {
    using Target = std::remove_pointer_t<T>;
    using Sized = std::conditional_t<std::is_void_v<Target>, char, Target>;
    return {kind_of<std::remove_cv_t<Target>>(), std::is_pointer_v<T>, std::is_const_v<Target>,
            sizeof(Sized)};
}

template <typename... T> struct Signature {
    static constexpr int count = sizeof...(T);
    static constexpr Parameter parameters[count + 1] = {describe<T>()...};

    // Unchecked, because the arguments lie in host memory. That also keeps the kernel, which is
    // checked, from being inlined here.
    template <size_t... I>
    __attribute__((no_sanitize("thread", "undefined"))) static void call(
        void (*kernel)(T...), void** arguments, std::index_sequence<I...>) {
        kernel(*static_cast<T*>(arguments[I])...);
    }
};
template <typename... T> Signature<T...> signature_of(void (*)(T...));

}  // namespace emu

#define EMU_PUBLIC extern "C" __attribute__((visibility("default")))

#define EMU_EXPORT(...)                                                                      \
    using EmuSignature = decltype(emu::signature_of(__VA_ARGS__));                           \
    EMU_PUBLIC const int emu_parameter_count = EmuSignature::count;                          \
    EMU_PUBLIC const emu::Parameter* const emu_parameters = EmuSignature::parameters;        \
    EMU_PUBLIC const auto emu_kernel = __VA_ARGS__;                                          \
    EMU_PUBLIC void emu_run_thread(void** arguments) {                                       \
        EmuSignature::call(__VA_ARGS__, arguments,                                           \
                           std::make_index_sequence<EmuSignature::count>());                 \
    }                                                                                        \
    /* An address in this kernel's shared memory, by which the runtime finds all of it. */   \
    EMU_PUBLIC void* emu_shared_anchor() {                                                   \
        __shared__ char anchor;                                                              \
        return &anchor;                                                                      \
    }
