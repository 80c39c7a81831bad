// What the kernels of attention's backward pass have in common. With P = softmax(S), and dO the result's gradient:
//
//   dV = Pᵀ dO    dP = dO Vᵀ    dS = P (dP - delta)    dQ = scale dS K    dK = scale dSᵀ Q
//
// A query's delta is dO · out, less the gradient of its log-sum-exp. P is computed again, from the query's statistics.
#pragma once
#include "attention/tile_list.cuh"

namespace gk {

// One sequence. Its queries are numbered among all tokens if they are packed, and its keys from its own first.
struct Extent {
  VisibleRange<int> visible;
  int batch, keys_at;  // one of them is zero
  int first, end;      // of its queries

  // The keys that some query sees. Tiles of keys start from the first.
  __device__ int first_key() const { return visible.begin(first); }
  __device__ int end_key() const { return visible.end(end - 1); }

  // The queries that see a key.
  __device__ int first_query(int key) const {
    return key < visible.valid ? max(key - visible.diagonal + 1, first) : end;
  }
  __device__ int end_query(int key) const { return min(key - visible.diagonal + visible.window + 1, end); }
};

struct BackwardTile {
  Extent extent;
  int start, head;  // its first query or key
};

template <class Config> struct BackwardJob : AttentionJob<Config> {
  using Base = AttentionJob<Config>;
  using T = typename Base::T;
  using C = compute_t<T>;
  using List = pick<Base::ragged, TileList, DenseTiles>;

  Heads<const T> grad;
  Heads<const f32> grad_lse;
  i64 has_grad_lse;
  Heads<T> dq, dk, dv;
  Heads<C> sink_terms;  // each query's part of the sinks' gradient

  // By batch, head and query. A probability is exp(score - base - offset), with the offset in bits on tensor cores.
  C *offsets, *deltas, *bases;
  i64 padded_queries;

  // The query heads of a KV head may be split over several blocks. Each then leaves dK and dV in float32.
  Divisor splits;
  i64 heads_per_split;
  Heads<f32> partial_dk, partial_dv;  // with a head for each split

  __device__ i64 statistics_at(i64 batch, i64 head, i64 query) const {
    return (batch * this->kv_heads.value * this->group.value + head) * padded_queries + query;
  }

  __device__ C delta_of(C dot, i64 batch, i64 head, i64 query) const {
    return has_grad_lse ? dot - *grad_lse.at(batch, head, query) : dot;
  }

  __device__ C sink_of(i64 head) const {
    const u8 *at = this->sinks + head * this->sink_step;
    if (!this->sink_size) return -infinity<C>();
    return this->sink_size == sizeof(T) ? convert<C>(*reinterpret_cast<const T *>(at))
                                        : *reinterpret_cast<const f32 *>(at);
  }

  // Stores a query's statistics, given its greatest score and its sum of exp(score - row_max). Returns the offset.
  __device__ C store_statistics(C &row_max, C row_sum, C delta, C unit, i64 batch, i64 head, i64 query,
                                bool stores) const {
    C sink = sink_of(head), base = fmax(row_max, sink);
    C sink_weight = sink == infinity<C>() ? 1 : exp_below(base, sink),
      total = row_sum * exp_below(base, row_max) + sink_weight;
    C offset = total == 0 ? infinity<C>() : log(total) * unit;
    row_max = total == 0 ? 0 : base;
    if (stores) {
      i64 at = statistics_at(batch, head, query);
      offsets[at] = offset, bases[at] = row_max, deltas[at] = delta;
      if (this->sink_size) *sink_terms.at(batch, head, query) = total == 0 ? 0 : -divide(sink_weight, total) * delta;
    }
    return offset;
  }

  __device__ C gain() const {
    if constexpr (Base::drops) return Base::template gain<C>();
    else return 1;
  }

  // Of a dense batch.
  __device__ Extent extent_of(int batch) const {
    return {this->template visible<int>(batch), batch, 0, 0, int(this->queries)};
  }

  // A work tile of `rows` queries or, ByKeys, of keys. Under a causal mask the longest come first.
  template <bool ByKeys> __device__ BackwardTile locate(const List &list, u32 index, int rows) const {
    if constexpr (Base::ragged) {
      auto [sequence, tile, head] = list[index];
      Extent e = {this->template visible<int>(sequence), 0, sequence.keys_at, sequence.first_query,
                  sequence.first_query + sequence.queries};
      e.visible.diagonal -= e.first;
      if (!ByKeys) return {e, e.first + tile * rows, head};
      return {e, e.first_key() + ((e.end_key() - e.first_key() - 1) / rows - tile) * rows, head};
    } else {
      u32 outer = list.tiles.quotient(index), tile = list.tiles.remainder(index);
      Extent e = extent_of(list.heads.quotient(outer));
      int start = ByKeys ? e.first_key() + tile * rows : (u32(list.tiles.value) - 1 - tile) * rows;
      return {e, start, int(list.heads.remainder(outer))};
    }
  }

  __device__ u32 count(const List &list, i64 dense) const {
    if constexpr (Base::ragged) return list.count();
    else return dense;
  }
};

// Whether no offset of a packed batch is invalid, so that its sequences do not overlap. By a whole warp.
template <class Job> __device__ inline bool offsets_are_valid(const Job &job) {
  bool invalid = false;
  for (int i = threadIdx.x % 32; i < job.sequences; i += 32) invalid |= job.sequence(i).invalid();
  return !__any_sync(~0u, invalid) && job.valid_sequences() == job.sequences;
}

// Lists the tiles of a packed batch's queries or, with no rows for a query, of its keys. If an offset is invalid there
// are none.
template <class Config> struct AttentionBackwardSchedule : AttentionSchedule<Config> {
  using Base = AttentionSchedule<Config>;

  __device__ static void run(const typename Base::Params &p) {
    int count = offsets_are_valid(p.job) ? p.job.sequences : 0;
    if (p.rows_per_query) Base::template list_tiles<false>(p, count);
    else Base::template list_tiles<true>(p, count);
  }
};

// Makes all the gradients of a packed batch NaN if an offset is invalid.
template <class Config> struct AttentionBackwardInvalid {
  using Job = BackwardJob<Config>;
  static constexpr int threads = 256;

  struct Params {
    Job job;
  };

  template <class T> __device__ static void fill(const Heads<T> &to, u32 heads, i64 tokens, i64 columns) {
    for (i64 token = blockIdx.x; token < tokens; token += gridDim.x)
      for (u32 head = threadIdx.x / 32; head < heads; head += threads / 32)
        for (i64 j = threadIdx.x % 32; j < columns; j += 32)
          *to.at(0, head, token, j) = convert<T>(not_a_number<f32>());
  }

  __device__ static void run(const Params &p) {
    const Job &job = p.job;
    if (offsets_are_valid(job)) return;
    u32 kv_heads = job.kv_heads.value, heads = kv_heads * job.group.value;
    fill(job.dq, heads, job.queries, job.head_dim), fill(job.sink_terms, heads, job.queries, job.sink_size > 0);
    fill(job.dk, kv_heads, job.keys, job.head_dim), fill(job.dv, kv_heads, job.keys, job.head_dim_v);
  }
};

}  // namespace gk
