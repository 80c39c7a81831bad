// cache[slots[token]] = rows[token], for the keys in the grid's first row and the values in its second. Elements move
// as bits or, into an FP8 cache, are divided by their head's scale in float32 and saturate.
//
// A block takes a few neighbouring tokens. Where tokens share a slot the last one wins, so that no two writes race: a
// block reads all later slots, and compares with its own only those that pass a bitmap of their hashes.
//
// Limited by latency when decoding, and otherwise by memory bandwidth.
#pragma once
#include "common/head_scales.cuh"
#include "common/index.cuh"
#include "common/kernel.cuh"

namespace gk {

template <class Config> struct WriteCache : Config {
  using Config::Threads, Config::Unroll, Config::VectorWidth, Config::MostTokens;
  using typename Config::Element, typename Config::Cache;
  using typename Config::Index, typename Config::Slot;
  using Bits = bits_t<Element>;

  static constexpr int threads = Threads, hash_bits = 15;

  struct Transfer {
    bits_t<Cache> *cache;
    const Bits *rows;
    i64 cache_strides[4], row_strides[3];
    i64 token_vectors;
    Divisor per_token, per_head;  // vectors, or one if there are none
  };

  struct Params {
    Transfer keys, values;
    const Slot *slots;
    i64 slot_step, tokens, tokens_per_block, capacity, page_size;
    HeadScales k_scale, v_scale;
  };

  struct Shared {
    u32 hashes[1 << hash_bits - 5];
    u64 slots[MostTokens];
    u32 superseded[MostTokens];
    i64 offsets[MostTokens];  // in the cache
  };

  __device__ static u32 hash(u64 slot) { return u32(slot) * 2654435761u >> 32 - hash_bits; }

  __device__ static void locate_tokens(const Params &p, const Transfer &t, Shared &s, i64 first, u32 count) {
    for (u32 i = threadIdx.x; i < sizeof(s.hashes) / 4; i += Threads) s.hashes[i] = 0;
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < count; i += Threads) {
      u64 slot = s.slots[i] = i64(p.slots[(first + i) * p.slot_step]);
      s.superseded[i] = 0;
      if (slot >= p.capacity) continue;
      s.offsets[i] = i64(slot / p.page_size) * t.cache_strides[0] + i64(slot % p.page_size) * t.cache_strides[1];
      atomicOr(s.hashes + hash(slot) / 32, 1u << hash(slot) % 32);
    }
    __syncthreads();
    constexpr int batch = 4;
#pragma unroll 1
    for (i64 next = first + 1 + threadIdx.x; next < p.tokens; next += batch * Threads) {
      u64 later[batch];
#pragma unroll
      for (int u = 0; u < batch; ++u)
        later[u] = next + u * Threads < p.tokens ? i64(p.slots[(next + u * Threads) * p.slot_step]) : -1;
#pragma unroll
      for (int u = 0; u < batch; ++u) {
        if (later[u] >= p.capacity || !(s.hashes[hash(later[u]) / 32] >> hash(later[u]) % 32 & 1)) continue;
#pragma unroll 1
        for (u32 i = 0; i < min(i64(count), next + u * Threads - first); ++i)
          if (s.slots[i] == later[u]) atomicOr(s.superseded + i, 1);
      }
    }
    __syncthreads();
  }

  __device__ static Vec<bits_t<Cache>, VectorWidth> stored(const Vec<Bits, VectorWidth> &run, f32 scale) {
    if constexpr (is_fp8<Cache>) {
      Vec<u8, VectorWidth> codes;
#pragma unroll
      for (int i = 0; i < VectorWidth; ++i)
        codes.at[i] = saturate_fp8<Cache>(convert<f32>(bit_cast<Element>(run.at[i])) / scale).bits;
      return codes;
    } else {
      return run;
    }
  }

  __device__ static void run(const Params &p) {
    __shared__ Shared s;
    const Transfer &t = blockIdx.y ? p.values : p.keys;
    i64 first = blockIdx.x * p.tokens_per_block;
    u32 count = min(p.tokens_per_block, p.tokens - first);
    Index vectors = count * Index(t.token_vectors);
#pragma unroll 1
    for (Index start = 0; start < vectors; start += Unroll * Threads) {
      Vec<Bits, VectorWidth> runs[Unroll];
      u32 token[Unroll];
      i64 to[Unroll];
      f32 scales[Unroll] = {};
#pragma unroll
      for (int u = 0; u < Unroll; ++u) {
        Index at = start + u * Threads + threadIdx.x, within = t.per_token.remainder(at);
        i64 head = t.per_head.quotient(within), column = t.per_head.remainder(within) * i64(VectorWidth);
        token[u] = at < vectors ? t.per_token.quotient(at) : count;
        to[u] = head * t.cache_strides[2] + column * t.cache_strides[3];
        i64 from = (first + token[u]) * t.row_strides[0] + head * t.row_strides[1] + column * t.row_strides[2];
        if (token[u] < count) runs[u] = load_aligned<VectorWidth>(t.rows + from);
        if (is_fp8<Cache> && token[u] < count) scales[u] = (blockIdx.y ? p.v_scale : p.k_scale).of(head);
      }
      if (start == 0) locate_tokens(p, t, s, first, count);  // while the first loads are in flight
#pragma unroll
      for (int u = 0; u < Unroll; ++u) {
        if (token[u] < count && s.slots[token[u]] < p.capacity && !s.superseded[token[u]])
          store_aligned(t.cache + s.offsets[token[u]] + to[u], stored(runs[u], scales[u]));
      }
    }
  }
};

}  // namespace gk
