// The part of OpenCL C that the kernels use, in CUDA. It includes nothing, since NVRTC comes with no headers.

#define INLINE static __device__ __forceinline__
#define EACH_LANE(i) _Pragma("unroll") for (int i = 0; i < N; i++)

#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#endif

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

INLINE int get_group_id(int axis) { return axis == 0 ? blockIdx.x : axis == 1 ? blockIdx.y : blockIdx.z; }
INLINE int get_local_id(int axis) { return axis == 0 ? threadIdx.x : axis == 1 ? threadIdx.y : threadIdx.z; }
#define barrier(fence) __syncthreads()

// The dot product of two words' signed bytes.

INLINE int tkd_dot_plus(int a, int b, int sum) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 610
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#else
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
#endif
    return sum;
}
INLINE int tkd_dot(int a, int b) { return tkd_dot_plus(a, b, 0); }

// Half precision. Off the GPU, where the tests run this text, the C++ compiler's own type does the rounding.

struct half {
    ushort bits;
    half() = default;
#ifdef __CUDA_ARCH__
    __device__ half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    __device__ float widened() const {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
#else
    half(float x) : bits(__builtin_bit_cast(ushort, (_Float16)x)) {}
    float widened() const { return __builtin_bit_cast(_Float16, bits); }
#endif
    template <class T> __device__ explicit operator T() const { return (T)widened(); }
};

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 530
#define HALF_ARITHMETIC(op, instruction)                                               \
    INLINE half operator op(half a, half b) {                                          \
        half c;                                                                        \
        asm(instruction ".f16 %0, %1, %2;" : "=h"(c.bits) : "h"(a.bits), "h"(b.bits)); \
        return c;                                                                      \
    }
#else
#define HALF_ARITHMETIC(op, instruction) \
    INLINE half operator op(half a, half b) { return a.widened() op b.widened(); }
#endif
HALF_ARITHMETIC(+, "add") HALF_ARITHMETIC(-, "sub") HALF_ARITHMETIC(*, "mul")
INLINE half operator/(half a, half b) { return a.widened() / b.widened(); }
INLINE half operator-(half a) { return -a.widened(); }

// Vectors. One of three lanes has the room of four, as in OpenCL, and is loaded and stored a lane at a time.

template <class T, int N> struct alignas(sizeof(T) * N > 8 ? 16 : sizeof(T) * (N + N % 2)) vec {
    T lane[N + N % 2];
    vec() = default;
    __device__ vec(T x) { EACH_LANE(i) lane[i] = x; }
    template <class A, class B, class... More> __device__ vec(A a, B b, More... more) : lane{(T)a, (T)b, (T)more...} {}
};

// TVM proves that a vector which it loads is aligned, and does not for one that it stores.
template <int N, class T> INLINE vec<T, N> vload(int offset, const T *from) {
    if (N != 3) return ((const vec<T, N> *)from)[offset];
    vec<T, N> x;
    EACH_LANE(i) x.lane[i] = from[offset * N + i];
    return x;
}

template <int N, class T> INLINE void vstore(vec<T, N> x, int offset, T *to) {
    if (N != 3 && (ulong)to % alignof(vec<T, N>) == 0) {
        ((vec<T, N> *)to)[offset] = x;
    } else {
        EACH_LANE(i) to[offset * N + i] = x.lane[i];
    }
}

#define BY_LANE(Result, value) \
    vec<Result, N> result;     \
    EACH_LANE(i) result.lane[i] = value; \
    return result;

template <class To, class T> INLINE To convert(T x) { return (To)x; }
template <class To, int N, class T> INLINE vec<To, N> convert(vec<T, N> x) { BY_LANE(To, (To)x.lane[i]) }

template <class To, class T> INLINE To reinterpret(T x) {
    To same;
    memcpy(&same, &x, sizeof same);
    return same;
}

// A comparison of vectors gives -1 where it holds, and a selection reads the top bit.
template <class T, class U, class C> INLINE auto select(T no, U yes, C condition) { return condition ? yes : no; }
template <class T, class C, int N> INLINE vec<T, N> select(vec<T, N> no, vec<T, N> yes, vec<C, N> condition) {
    BY_LANE(T, condition.lane[i] >> (8 * sizeof(C) - 1) ? yes.lane[i] : no.lane[i])
}

#define VECTOR_OPERATOR(op, Result, sign)                                                       \
    template <class T, class U, int N> INLINE vec<Result, N> operator op(vec<T, N> a, vec<U, N> b) { \
        BY_LANE(Result, sign(a.lane[i] op b.lane[i]))                                           \
    }
#define ARITHMETIC(op) VECTOR_OPERATOR(op, T, )
#define COMPARISON(op)                                                           \
    INLINE bool operator op(half a, half b) { return a.widened() op b.widened(); } \
    VECTOR_OPERATOR(op, int, -(int))
ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/) ARITHMETIC(%)
ARITHMETIC(&) ARITHMETIC(|) ARITHMETIC(^) ARITHMETIC(<<) ARITHMETIC(>>)
COMPARISON(<) COMPARISON(<=) COMPARISON(>) COMPARISON(>=) COMPARISON(==) COMPARISON(!=)
VECTOR_OPERATOR(&&, int, -(int)) VECTOR_OPERATOR(||, int, -(int))
template <class T, int N> INLINE vec<int, N> operator!(vec<T, N> x) { BY_LANE(int, -(int)!x.lane[i]) }
template <class T, int N> INLINE vec<T, N> operator~(vec<T, N> x) { BY_LANE(T, ~x.lane[i]) }
template <class T, int N> INLINE vec<T, N> operator-(vec<T, N> x) { BY_LANE(T, -x.lane[i]) }

// One instruction multiplies and adds a pair of halves.
INLINE vec<half, 2> fma(vec<half, 2> a, vec<half, 2> b, vec<half, 2> c) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 530
    uint sum;
    asm("fma.rn.f16x2 %0, %1, %2, %3;"
        : "=r"(sum) : "r"(reinterpret<uint>(a)), "r"(reinterpret<uint>(b)), "r"(reinterpret<uint>(c)));
    return reinterpret<vec<half, 2>>(sum);
#else
    const int N = 2;
    BY_LANE(half, a.lane[i].widened() * b.lane[i].widened() + c.lane[i].widened())
#endif
}

// CUDA has these for float and double.

#define OF_ONE(name)                                      \
    INLINE half name(half x) { return name(x.widened()); } \
    template <class T, int N> INLINE vec<T, N> name(vec<T, N> x) { BY_LANE(T, name(x.lane[i])) }
#define OF_TWO(name)                                                            \
    INLINE half name(half a, half b) { return name(a.widened(), b.widened()); } \
    template <class T, int N> INLINE vec<T, N> name(vec<T, N> a, vec<T, N> b) { BY_LANE(T, name(a.lane[i], b.lane[i])) }
OF_ONE(floor) OF_ONE(ceil) OF_ONE(trunc) OF_ONE(round) OF_ONE(rint) OF_ONE(nearbyint) OF_ONE(fabs) OF_ONE(sqrt)
OF_ONE(exp) OF_ONE(exp2) OF_ONE(log) OF_ONE(log2) OF_ONE(log10) OF_ONE(log1p) OF_ONE(erf)
OF_ONE(sin) OF_ONE(cos) OF_ONE(tan) OF_ONE(asin) OF_ONE(acos) OF_ONE(atan)
OF_ONE(sinh) OF_ONE(cosh) OF_ONE(tanh) OF_ONE(asinh) OF_ONE(acosh) OF_ONE(atanh)
OF_TWO(min) OF_TWO(max) OF_TWO(pow) OF_TWO(fmod)
