// float4 and its kin, with the alignment that they have on a device.
#pragma once

#define EMU_VECTORS(name, T)                                                \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                      \
    struct name##3 { T x, y, z; };                                          \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }              \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }      \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

EMU_VECTORS(char, signed char)
EMU_VECTORS(uchar, unsigned char)
EMU_VECTORS(short, short)
EMU_VECTORS(ushort, unsigned short)
EMU_VECTORS(int, int)
EMU_VECTORS(uint, unsigned)
EMU_VECTORS(longlong, long long)
EMU_VECTORS(ulonglong, unsigned long long)
EMU_VECTORS(float, float)
EMU_VECTORS(double, double)
