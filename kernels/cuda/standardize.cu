// Group normalization and its gradient. A team of `lanes` threads shares a group.
#include "combine.cuh"
#include "packs.cuh"

template <int COUNT> struct Sums {
    double at[COUNT] = {};

    __device__ void merge(const Sums& other) {
        #pragma unroll
        for (int i = 0; i < COUNT; ++i) at[i] += other.at[i];
    }
};

// Callbacks get an entry of x, its weight, and `third`: its gradient if GRADIENT, else its bias.
template <typename T, bool GRADIENT> struct Group {
    static constexpr int WIDTH = PACK_WIDTH<T>;
    const T *x, *weight, *third;
    int lanes, lane;
    Index number, channels, width, first_channel, start;
    Index pixels;  // Teams beyond the last group have none, but must join the sums.

    __device__ Group(const T* x, const T* weight, const T* third, Index samples, Index pixels,
                     Index channels, Index groups, int lanes)
        : x(x), weight(weight), third(third), lanes(lanes), lane(threadIdx.x % lanes),
          number(thread_in_grid() / lanes), channels(channels), width(channels / groups),
          first_channel(number % groups * width), start(number / groups * pixels * channels),
          pixels(number < samples * groups ? pixels : 0) {}

    template <typename Visit> __device__ void for_each_pack(Visit visit) const {
        const Index across = (width + WIDTH - 1) / WIDTH, down = lanes / across;
        const Index sideways = lanes % across;
        for (Index pixel = lane / across, pack = lane % across; pixel < pixels;) {
            const Index channel = first_channel + pack * WIDTH;
            const Index at = start + pixel * channels + channel;
            const unsigned present = present_from<WIDTH>(pack * WIDTH, width);
            visit(at, present, load<WIDTH>(x + at, present), load<WIDTH>(weight + channel, present),
                  load<WIDTH>(third + (GRADIENT ? at : channel), present));
            pixel += down, pack += sideways;
            if (pack >= across) ++pixel, pack -= across;
        }
    }

    template <int COUNT, typename Formula> __device__ Sums<COUNT> means(Formula terms) const {
        Sums<COUNT> sums;
        for_each_pack([&](Index, unsigned present, auto a, auto b, auto c) {
            #pragma unroll
            for (int v = 0; v < WIDTH; ++v)
                if (present >> v & 1) sums.merge(terms(a.at[v], b.at[v], c.at[v]));
        });
        combine(sums, 1, lanes);
        share(sums, 1, lanes);
        #pragma unroll
        for (int i = 0; i < COUNT; ++i) sums.at[i] /= pixels * width;
        return sums;
    }

    __device__ double centre(int centred) const {
        return centred ? means<1>([](double x, double, double) { return Sums<1>{{x}}; }).at[0] : 0;
    }

    template <typename Formula> __device__ void write(T* out, Formula formula) const {
        for_each_pack([&](Index at, unsigned present, auto a, auto b, auto c) {
            Pack<T, WIDTH> pack;
            #pragma unroll
            for (int v = 0; v < WIDTH; ++v) pack.at[v] = T(formula(a.at[v], b.at[v], c.at[v]));
            stream_out(out + at, pack, present);
        });
    }
};

template <typename T>
__global__ void __launch_bounds__(BLOCK)
    standardize(const T* __restrict__ x, const T* __restrict__ weight, const T* __restrict__ bias,
                T* __restrict__ out, double epsilon, int centred, Index samples, Index pixels,
                Index channels, Index groups, int lanes) {
    const Group<T, false> group(x, weight, bias, samples, pixels, channels, groups, lanes);
    const double mean = group.centre(centred);
    const auto square = [&](double x, double, double) {
        return Sums<1>{{(x - mean) * (x - mean)}};
    };
    const double scale = rsqrt(group.template means<1>(square).at[0] + epsilon);
    group.write(out, [&](double x, double w, double b) { return (x - mean) * scale * w + b; });
}

// Also leaves each group's mean and scale for `channel_sums`.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    standardize_gradient(const T* __restrict__ x, const T* __restrict__ weight,
                         const T* __restrict__ grad, double* __restrict__ means,
                         double* __restrict__ scales, T* __restrict__ out, double epsilon,
                         int centred, Index samples, Index pixels, Index channels, Index groups,
                         int lanes) {
    const Group<T, true> group(x, weight, grad, samples, pixels, channels, groups, lanes);
    const double mean = group.centre(centred);
    const Sums<3> moments = group.template means<3>([&](double x, double w, double g) {
        return Sums<3>{{(x - mean) * (x - mean), g * w * (x - mean), g * w}};
    });
    const double scale = rsqrt(moments.at[0] + epsilon), slope = moments.at[1] * scale;
    const double shift = centred ? moments.at[2] : 0;
    if (group.pixels && group.lane == 0) means[group.number] = mean, scales[group.number] = scale;
    group.write(out, [&](double x, double w, double g) {
        return scale * (g * w - shift - (x - mean) * scale * slope);
    });
}

// A thread takes one pack of the channels of one piece.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    channel_sums(const T* __restrict__ x, const T* __restrict__ grad,
                 const double* __restrict__ means, const double* __restrict__ scales,
                 T* __restrict__ sums, Index samples, Index pixels, Index channels, Index groups,
                 Index length, Index pieces) {
    constexpr int WIDTH = PACK_WIDTH<T>;
    const Index across = (channels + WIDTH - 1) / WIDTH, piece = thread_in_grid() / across;
    if (piece >= pieces) return;
    const Index channel = thread_in_grid() % across * WIDTH;
    const unsigned present = present_from<WIDTH>(channel, channels);
    Index own[WIDTH];
    Sums<2> totals[WIDTH];
    #pragma unroll
    for (int v = 0; v < WIDTH; ++v) own[v] = min(channel + v, channels - 1) / (channels / groups);
    for (Index sample = piece * length; sample < min((piece + 1) * length, samples); ++sample)
        for (Index row = sample * pixels; row < (sample + 1) * pixels; ++row) {
            const auto values = load<WIDTH>(x + row * channels + channel, present);
            const auto g = load<WIDTH>(grad + row * channels + channel, present);
            #pragma unroll
            for (int v = 0; v < WIDTH; ++v) {
                const Index group = sample * groups + own[v];
                const double y = (values.at[v] - means[group]) * scales[group];
                totals[v].merge({{g.at[v] * y, g.at[v]}});
            }
        }
    #pragma unroll
    for (int i = 0; i < 2; ++i) {
        Pack<T, WIDTH> pack;
        #pragma unroll
        for (int v = 0; v < WIDTH; ++v) pack.at[v] = T(totals[v].at[i]);
        store(sums + (i * pieces + piece) * channels + channel, pack, present);
    }
}
