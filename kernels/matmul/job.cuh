// The arrays of a matrix product and its epilogue, which every matmul kernel takes alike.
// Go packs these structs in ops/matmul.
#pragma once
#include "common/activation.cuh"
#include "common/held.cuh"
#include "common/operand.cuh"
#include "common/tile_order.cuh"
#include "matmul/im2col.cuh"

namespace gk {

// A running sum is a residual in the type that the product is summed in.
enum Addend { absent, by_column, by_element, running_sum };

// out = Activation(a bᵀ + bias) + residual, where a is m by k and b is n by k.
template <class Config> struct GemmJob : Config {
  using Config::Bias, Config::Residual, Config::BatchRank;
  using Config::VectorEpilogue;  // out, bias and residual are aligned to the kernel's vectors, which divide n
  using typename Config::Element, typename Config::Activation;
  using typename Config::Out;  // wider than Element for the partial sums of split-K

  using T = Element;
  using Compute = compute_t<T>;
  using ResidualType = pick<Residual == running_sum, Compute, T>;
  static constexpr int rank = BatchRank;
  static constexpr bool rows_share_bias = Bias != by_element, is_im2col = false;

  struct Matrices {
    Matrix<Out> out;
    Matrix<const T> a, b, bias;
    Matrix<const ResidualType> residual;
  };

  struct Params {
    Matrices first;
    i64 m, n, k;
    Walk<BatchRank, 5> batch;

    __device__ Matrices matrices(u32 index) const {
      auto place = batch.locate(index);
      Matrices found = first;
      found.out.data += place.offset[0], found.a.data += place.offset[1], found.b.data += place.offset[2];
      found.bias.data += place.offset[3], found.residual.data += place.offset[4];
      return found;
    }
  };

  // The epilogue of the result's row i from column j on. What is out of bounds is neither read nor written.
  //
  // A store could alias the bias or residual, so their later loads cannot pass it: apply several vectors before storing
  // any.
  struct Row {
    Matrix<Out> out;
    Matrix<const T> bias;
    Matrix<const ResidualType> residual;
    int columns, valid;  // from j on; valid is zero below the last row

    __device__ Row(const Params &p, const Matrices &all, i64 i, i64 j)
        : out(all.out), bias(all.bias), residual(all.residual) {
      columns = min(p.n - j, i64(1 << 30)), valid = i < p.m ? columns : 0;
      out.data = out.at(i, j), bias.data = bias.at(Bias == by_column ? 0 : i, j), residual.data = residual.at(i, j);
    }

    template <Addend How, int N, class U> __device__ PackedVec<U, N> read(const Matrix<const U> &from, int j) const {
      int end = How == by_column ? columns : valid;
      PackedVec<U, N> values = {};
      if constexpr (How != absent && !VectorEpilogue)
        values.set(load<gathered, N>(from.at(0, j), from.column, end - j));
      else if (How != absent && j < end) values.set(load_run<N>(from.data + j));
      return values;
    }

    template <int N> __device__ PackedVec<T, N> read_bias(int j) const { return read<Addend(Bias), N>(bias, j); }

    template <int N> __device__ Vec<Compute, N> apply(int j, Vec<Compute, N> acc) const {
      return apply(j, acc, read_bias<N>(j));
    }

    template <int N>
    __device__ Vec<Compute, N> apply(int j, Vec<Compute, N> acc, const PackedVec<T, N> &bias_values) const {
      auto residual_values = read<Addend(Residual), N>(residual, j);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        Compute value = Activation::apply(Bias == absent ? acc.at[i] : acc.at[i] + bias_values[i]);
        acc.at[i] = Residual == absent ? value : rounded_sum(value, residual_values[i]);
      }
      return acc;
    }

    template <int N> __device__ void store_vector(int j, const Vec<Compute, N> &values) const {
      if constexpr (!VectorEpilogue && is_half<Out> && N == 2 && __CUDA_ARCH__ >= 800) {
        // If ptxas pairs the conversions itself, it moves them above wgmma_wait, and then serialises the wgmmas.
        u32 pair = narrow_pair<T>(values.at[0], values.at[1]);
        store_if(j < valid, out.at(0, j), T{u16(pair)}), store_if(j + 1 < valid, out.at(0, j + 1), T{u16(pair >> 16)});
      } else if constexpr (!VectorEpilogue) {
#pragma unroll
        for (int i = 0; i < N; ++i) store_if(j + i < valid, out.at(0, j + i), convert<Out>(values.at[i]));
      } else if (j < valid) {
        store<aligned>(out.data + j, values);
      }
    }

    // Prefetches the bias and residual at column j.
    __device__ void prefetch(int j) const {
      if (Bias != absent && j < valid) asm volatile("prefetch.global.L1 [%0];" ::"l"(bias.at(0, j)));
      if (Residual != absent && j < valid) prefetch_line_to_l2(residual.at(0, j));
    }
  };

  __device__ static void store_one(const Params &p, const Matrices &all, i64 i, i64 j, Compute sum) {
    Row row(p, all, i, j);
    row.store_vector(0, row.apply(0, Vec<Compute, 1>{sum}));
  }
};

template <class Config> using MatmulJob = pick<Config::IsIm2col, Im2colJob<GemmJob<Config>>, GemmJob<Config>>;

template <class Job> struct TiledParams {
  typename Job::Params job;
  TileScheduler scheduler;

  __device__ i64 k_of(u32 matrix) const { return job.k; }
};

// Where the batch is the splits of a longer k, the last split may be shorter. It is the matrices from `first` on.
struct LastSplit {
  i64 first, k;

  __device__ i64 k_of(u32 matrix, i64 whole) const { return matrix < first ? whole : k; }
};

template <class Job> struct RaggedParams {
  typename Job::Params job;
  TileScheduler scheduler;
  LastSplit last;

  __device__ i64 k_of(u32 matrix) const { return last.k_of(matrix, job.k); }
};

}  // namespace gk
