// FlashAttention on the CUDA cores, for any type, layout and head size: out = softmax(scale q kᵀ + mask) v.
//
// A group of ThreadsPerRow threads has RowsPerThread queries. Of each, a thread has two 16-byte vectors of the scores
// for a tile of keys, and two of each of Panels of the result. A panel has as many columns as a tile has keys. q and k,
// and then v, are double-buffered through shared memory tile_k at a time, in row-major order.
//
// With few queries it Decodes: the rows are those of all the query heads of one KV head, which so read their keys once
// (PackGQA), and the keys may be split over blocks, for attention/tiled_merge.cuh to merge.
//
// float64 may be multiplied OnTensorCores. A group is then a quad of each of one to four warps, which have 16 rows by
// 32 keys or columns, laid out as common/mma.cuh describes.
//
// Limited by instruction issue, and by register bank conflicts among the FMAs' operands.
#pragma once
#include "attention/tile_list.cuh"
#include "attention/tiled_merge.cuh"
#include "common/copy.cuh"
#include "common/kernel.cuh"
#include "common/mma.cuh"
#include "common/promotion.cuh"
#include "common/team.cuh"

namespace gk {

template <class Config> struct AttentionTiled : Config {
  using Config::Decodes, Config::Panels, Config::OnTensorCores;
  using Config::Threads, Config::ThreadsPerRow, Config::RowsPerThread, Config::PromotionInterval;
  using Config::Vectorized;  // the rows of q, k and v are whole aligned vectors, of as many elements as C's
  using Job = AttentionJob<Config>;

  using T = typename Job::T;
  using Cache = typename Job::Cache;
  using C = compute_t<T>;
  using Mask = typename Job::Mask;
  static constexpr int threads = Threads, resident = Config::BlocksPerSM, row_groups = threads / ThreadsPerRow,
                       tile_rows = RowsPerThread * row_groups;
  static constexpr int width = 16 / sizeof(C), thread_n = OnTensorCores ? 8 : 2 * width,
                       tile_n = ThreadsPerRow * thread_n, tile_k = OnTensorCores ? 32 : 8 * width;
  static constexpr int thread_columns = Panels * thread_n, warps_across = OnTensorCores ? ThreadsPerRow / 4 : 1;
  using Acc = C[RowsPerThread][thread_n];

  // On the CUDA cores two groups are interleaved, so that neighbouring lanes read the same 16 bytes of k and v.
  using RowLanes = pick<OnTensorCores, LaneReduction<4>, LaneReduction<ThreadsPerRow, 2>>;
  __device__ static int warp_across() { return threadIdx.x / 32 % warps_across; }
  __device__ static int lane() {
    return OnTensorCores ? warp_across() * 4 + threadIdx.x % 4 : threadIdx.x / 2 % ThreadsPerRow;
  }
  __device__ static int row_group() { return threadIdx.x / (2 * ThreadsPerRow) * 2 + threadIdx.x % 2; }

  // Where a thread's rows, keys and columns are in the tile.
  __device__ static int row(int i) {
    if constexpr (OnTensorCores) return threadIdx.x / (32 * warps_across) * 16 + threadIdx.x % 32 / 4 + 8 * i;
    else return row_group() + i * row_groups;
  }
  __device__ static int key(int j) {
    if constexpr (OnTensorCores) return warp_across() * 32 + j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
    else return lane() + j * ThreadsPerRow;
  }
  __device__ static int column(int j) {
    if constexpr (OnTensorCores) return j / thread_n * tile_n + key(j % thread_n);
    else return (lane() + j / width * ThreadsPerRow) * width + j % width;
  }

  __device__ static constexpr int row_of(int sum) { return sum / thread_columns; }

  struct Params {
    Job job;
    Divisor chunks;
    pick<Job::ragged, TileList, DenseTiles> list;
    SplitRows<C> split;
  };

  // The padding avoids bank conflicts between neighbouring rows.
  static constexpr int qk_pitch = tile_k + (OnTensorCores ? 8 : width);
  union Stage {
    struct {
      C q[tile_rows][qk_pitch], k[tile_n][qk_pitch];
    } qk;  // named, since NVRTC 12.4 has no anonymous structs
    C v[tile_k][tile_n + 2 * OnTensorCores];
  };

  struct Shared {
    Stage stages[2];
    C probs[tile_rows][tile_n + (OnTensorCores ? 8 : ThreadsPerRow)];  // a group reads only its own rows
  };

  // Starts copying `rows` by `columns` elements. The rest of the Columns of every line becomes zero. `rows_at` is
  // the first element's address or, if Scattered, gives each row's.
  template <int Columns, bool Scattered = false, int Lines, int Pitch, class From, class Rows>
  __device__ static void copy(C (&to)[Lines][Pitch], const Heads<const From> &heads, Rows rows_at, int rows,
                              int columns) {
    constexpr int vec = Vectorized ? width : 1, threads_per_line = Columns / vec,
                  lines_per_pass = threads / threads_per_line;
    u32 thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));  // or the compiler keeps every copy's offsets, and spills
    int line = thread / threads_per_line, along = thread % threads_per_line * vec,
        valid = along < columns ? rows - line : 0;
    const From *from = heads.data;
    if constexpr (!Scattered) from = rows_at;
    from += line * heads.row + along * (Vectorized ? 1 : heads.column);
    constexpr bool converts = Vectorized && !same<From, C>;  // then all loads come before the first store
    constexpr int passes = (Lines + lines_per_pass - 1) / lines_per_pass, unroll = converts ? passes : 8;
    Vec<From, vec> runs[passes] = {};
#pragma unroll unroll
    for (int i = 0; i < Lines; i += lines_per_pass, from += lines_per_pass * heads.row) {
      if (Lines % lines_per_pass && line + i >= Lines) break;
      if constexpr (Scattered)
        from = i < valid ? rows_at(line + i) + along * (Vectorized ? 1 : heads.column) : heads.data;
      if constexpr (converts) {
        if (i < valid) runs[i / lines_per_pass] = load_aligned<vec>(from);
      } else if constexpr (Vectorized) {
        cp_async_16(&to[line + i][along], from, i < valid ? 16 : 0);
      } else {
        cp_async_element(&to[line + i][along], from, i < valid);
      }
    }
    if constexpr (converts) {
#pragma unroll
      for (int i = 0; i < Lines; i += lines_per_pass)
        if (Lines % lines_per_pass == 0 || line + i < Lines)
          store<on_chip>(&to[line + i][along], runs[i / lines_per_pass]);
    }
  }

  // Reduces a value of each thread of a group. Its warps meet in the padding of `probs`, once between two stages.
  template <class Combine> __device__ static C across_warps(Shared &s, int i, C value, Combine combine) {
    if constexpr (warps_across > 1) {
      C *of_warps = s.probs[row(i)] + tile_n;
      if (threadIdx.x % 4 == 0) of_warps[warp_across()] = value;
      __syncthreads();
      value = of_warps[0];
#pragma unroll
      for (int warp = 1; warp < warps_across; ++warp) value = combine(value, of_warps[warp]);
    }
    return value;
  }

  // Adds the product of a stage's tile_k terms, from a thread's two rows of A. `b_at` gives two terms of a column.
  // Those are neighbours, which a sum may take in place of the two that the instruction names.
  template <int Count, class B>
  __device__ static void add_mma(C (&sums)[2][Count], int first, const C *upper, const C *lower, B b_at) {
#pragma unroll
    for (int step = 0; step < tile_k; step += 8) {
      int k = step + threadIdx.x % 4 * 2;
      Vec<C, 2> above = load_run<2>(upper + k), below = load_run<2>(lower + k);
#pragma unroll
      for (int j = 0; j < thread_n / 2; ++j) {
        Vec<C, 2> b = b_at(warp_across() * 32 + 8 * j + threadIdx.x % 32 / 4, k);
        C *top = sums[0] + first + 2 * j, *bottom = sums[1] + first + 2 * j;
        C acc[] = {top[0], top[1], bottom[0], bottom[1]};
        mma<C>(acc, Vec<C, 4>{above.at[0], below.at[0], above.at[1], below.at[1]}, b.at[0], b.at[1]);
        top[0] = acc[0], top[1] = acc[1], bottom[0] = acc[2], bottom[1] = acc[3];
      }
    }
  }

  // A stage's products are first summed by themselves, even and odd columns apart, since short sums round less.
  __device__ static void add_qk(Acc &scores, const Stage &stage) {
    Acc parts[2] = {};
#pragma unroll
    for (int first = 0; first < tile_k; first += width) {
      Vec<C, width> q[RowsPerThread], k[thread_n];
#pragma unroll
      for (int i = 0; i < RowsPerThread; ++i) q[i] = load_run<width>(stage.qk.q[row(i)] + first);
#pragma unroll
      for (int j = 0; j < thread_n; ++j) k[j] = load_run<width>(stage.qk.k[key(j)] + first);
#pragma unroll
      for (int n = 0; n < thread_n * width * RowsPerThread; ++n) {
        int j = n / (width * RowsPerThread), d = n / RowsPerThread % width, i = n % RowsPerThread;
        parts[d % 2][i][j] = fma(q[i].at[d], k[j].at[d], parts[d % 2][i][j]);
      }
    }
#pragma unroll
    for (int i = 0; i < RowsPerThread * thread_n; ++i)
      scores[i / thread_n][i % thread_n] += parts[0][i / thread_n][i % thread_n] + parts[1][i / thread_n][i % thread_n];
  }

  // The stage has the values of the tile's keys from `begin` on.
  __device__ static void add_pv(C (&acc)[RowsPerThread][thread_columns], int panel, const Shared &s, const Stage &stage,
                                int begin) {
    Acc part = {};
#pragma unroll
    for (int first = 0; first < tile_k; first += width) {
      Vec<C, width> probs[RowsPerThread];
#pragma unroll
      for (int i = 0; i < RowsPerThread; ++i) probs[i] = load_run<width>(s.probs[row(i)] + begin + first);
#pragma unroll
      for (int k = 0; k < width; ++k) {
        Vec<C, width> v[] = {load_run<width>(stage.v[first + k] + column(0)),
                             load_run<width>(stage.v[first + k] + column(width))};
#pragma unroll
        for (int n = 0; n < RowsPerThread * thread_n; ++n) {
          // In serpentine order, so that each FMA reuses an operand of the last.
          int j = n / RowsPerThread, i = j % 2 ? RowsPerThread - 1 - n % RowsPerThread : n % RowsPerThread;
          part[i][j] = fma(probs[i].at[k], v[j / width].at[j % width], part[i][j]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < RowsPerThread * thread_n; ++i)
      acc[i / thread_n][panel * thread_n + i % thread_n] += part[i / thread_n][i % thread_n];
  }

  // Of what remains, how much lies in a tile.
  __device__ static int clamp_to(int most, i64 remaining) { return min(max(remaining, i64(0)), i64(most)); }

  // The keys from `begin` up to `end` are visible. The mask's loads are unconditional, so none waits for another.
  __device__ static void scale_and_mask(const Job &job, C (&scores)[thread_n], const Mask *mask, int begin, int end) {
#pragma unroll
    for (int j = 0; j < thread_n; ++j) {
      C score = job.scaled(scores[j]);
      if constexpr (!same<Mask, NoMask>)
        score = Job::masked(score, mask[(key(j) < end ? key(j) : 0) * job.mask.column]);
      scores[j] = select((key(j) >= begin) & (key(j) < end), score, -infinity<C>());
    }
  }

  __device__ static void run(const Params &p) {
    const Job &job = p.job;
    Shared &s = *reinterpret_cast<Shared *>(dynamic_shared);
    u32 tile = p.chunks.quotient(blockIdx.x), head, batch, kv, split = 0;
    if constexpr (Decodes) split = p.split.splits.remainder(tile), tile = p.split.splits.quotient(tile);
    i64 m0, queries = job.queries;
    Sequence sequence;
    if constexpr (Job::ragged) {
      if (tile >= p.list.count()) return;
      RaggedTile work = p.list[tile];
      sequence = work.sequence, head = work.head, batch = sequence.first_query, kv = job.group.quotient(head);
      m0 = work.tile * tile_rows, queries = sequence.queries;
    } else {
      u32 outer = p.list.tiles.quotient(tile);
      head = p.list.heads.remainder(outer), batch = p.list.heads.quotient(outer), kv = job.group.quotient(head);
      m0 = (p.list.tiles.value - 1 - p.list.tiles.remainder(tile)) * tile_rows;
    }
    if constexpr (Decodes) kv = head, queries *= job.group.value;
    auto head_of = [&](i64 m) -> u32 { return Decodes ? kv * job.group.value + job.group.remainder(u32(m)) : head; };
    auto query_of = [&](i64 m) -> i64 { return Decodes ? job.group.quotient(u32(m)) : m; };
    i64 column0 = i64(p.chunks.remainder(blockIdx.x)) * Panels * tile_n;
    int rows = clamp_to(tile_rows, queries - m0), columns = clamp_to(Panels * tile_n, job.head_dim_v - column0),
        write_stage = 0;
    VisibleRange<i64> visible;
    if constexpr (Job::ragged) visible = job.template visible<i64>(sequence);
    else visible = job.template visible<i64>(batch);
    i64 begin = visible.begin(query_of(m0)), end = visible.end(query_of(m0 + rows - 1));
    if constexpr (Decodes) {
      i64 share = (p.split.splits.quotient(u32(max(end - begin - 1, i64(0))) / tile_n) + 1) * tile_n;
      begin += split * share, end = min(end, begin + share);
    }
    bool invalid = false;
    if constexpr (Job::ragged) {
      if ((invalid = job.lacks_keys(sequence, begin, end))) end = begin;
    }

    auto keys_from = [&](const Heads<const Cache> &heads, i64 first, i64 column) {
      if constexpr (Job::paged)
        return [&, first, column](int i) { return job.row_of(heads, sequence, kv, first + i) + column * heads.column; };
      else return heads.at(Job::ragged ? sequence.keys_at : batch, kv, first, column);
    };
    auto load_qk = [&](i64 first, i64 d) {
      int valid_k = clamp_to(tile_k, job.head_dim - d);
      auto q_row = [&](int i) { return job.q.at(batch, head_of(m0 + i), query_of(m0 + i), d); };
      if constexpr (Decodes) copy<tile_k, true>(s.stages[write_stage].qk.q, job.q, q_row, rows, valid_k);
      else copy<tile_k>(s.stages[write_stage].qk.q, job.q, job.q.at(batch, head, m0, d), rows, valid_k);
      copy<tile_k, Job::paged>(s.stages[write_stage].qk.k, job.k, keys_from(job.k, first, d),
                               clamp_to(tile_n, end - first), valid_k);
    };
    auto load_v = [&](i64 first, int panel) {
      copy<tile_n, Job::paged>(s.stages[write_stage].v, job.v, keys_from(job.v, first, column0 + panel * tile_n),
                               clamp_to(tile_k, end - first), columns - panel * tile_n);
    };
    // Returns the stage that was filled last, and frees the other to be filled.
    auto next_stage = [&]() -> const Stage & {
      cp_async_commit(), cp_async_wait(), __syncthreads();
      write_stage ^= 1;
      return s.stages[write_stage ^ 1];
    };

    C row_max[RowsPerThread], row_sums[RowsPerThread] = {};
    C acc[RowsPerThread][thread_columns] = {};
    RescaledTotals<C, RowsPerThread * thread_columns, RowsPerThread, PromotionInterval, row_of> totals;
#pragma unroll
    for (C &t : row_max) t = -infinity<C>();
    if (begin < end) load_qk(begin, 0);
#pragma unroll 1
    for (i64 first = begin; first < end; first += tile_n) {
      Acc scores = {};
      i64 d = 0;
#pragma unroll 1
      do {
        const Stage &stage = next_stage();
        if (d + tile_k < job.head_dim) load_qk(first, d + tile_k);
        else load_v(first, 0);
        if constexpr (!OnTensorCores) add_qk(scores, stage);
        else
          add_mma(scores, 0, stage.qk.q[row(0)], stage.qk.q[row(1)],
                  [&](int key, int k) { return load_run<2>(stage.qk.k[key] + k); });
      } while ((d += tile_k) < job.head_dim);

#pragma unroll
      for (int i = 0; i < RowsPerThread; ++i) {
        i64 m = m0 + min(row(i), rows - 1), query = query_of(m);
        if constexpr (is_fp8<Cache>) {
#pragma unroll
          for (C &score : scores[i]) score *= job.k_scale.of(kv);
        }
        scale_and_mask(job, scores[i], job.mask.at(batch, head_of(m), query, first),
                       clamp_to(tile_n, visible.begin(query) - first), clamp_to(tile_n, visible.end(query) - first));
      }
      C rescales[RowsPerThread];
#pragma unroll
      for (int i = 0; i < RowsPerThread; ++i) {
        C new_max = row_max[i], added = 0;
#pragma unroll
        for (C score : scores[i]) new_max = fmax(new_max, score);
        new_max = across_warps(s, i, RowLanes::max(new_max), [](C a, C b) { return fmax(a, b); });
        C rescale = rescales[i] = exp_below(new_max, row_max[i]);
#pragma unroll
        for (int j = 0; j < thread_n; ++j)
          acc[i][j] *= rescale, added += s.probs[row(i)][key(j)] = exp_below(new_max, scores[i][j]);
#pragma unroll
        for (int j = thread_n; j < thread_columns; ++j) acc[i][j] *= rescale;
        if constexpr (Job::drops) {
#pragma unroll 1
          for (int j = 0; j < thread_n; ++j)
            s.probs[row(i)][key(j)] *=
                job.keeps(batch, head_of(m0 + row(i)), query_of(m0 + row(i)), first + key(j) - visible.begin(0));
        }
        row_max[i] = new_max, row_sums[i] = fma(row_sums[i], rescale, added);
      }
      totals.rescale(rescales);

      int keys = clamp_to(tile_n, end - first);
#pragma unroll
      for (int panel = 0; panel < Panels; ++panel) {
#pragma unroll 1
        for (int j = 0; j < keys; j += tile_k) {
          const Stage &stage = next_stage();
          if (j + tile_k < keys) load_v(first + j + tile_k, panel);
          else if (panel + 1 < Panels) load_v(first, panel + 1);
          else if (first + tile_n < end) load_qk(first + tile_n, 0);
          if constexpr (!OnTensorCores) add_pv(acc, panel, s, stage, j);
          else
            add_mma(acc, panel * thread_n, s.probs[row(0)] + j, s.probs[row(1)] + j,
                    [&](int column, int k) { return Vec<C, 2>{stage.v[k][column], stage.v[k + 1][column]}; });
        }
      }
      if (totals.due(u32(first - begin) / tile_n + 1)) totals.promote(acc[0], row_sums);
    }
    totals.finish(acc[0], row_sums);

#pragma unroll
    for (int i = 0; i < RowsPerThread; ++i) {
      C total = RowLanes::sum(invalid ? not_a_number<C>() : row_sums[i]);
      total = across_warps(s, i, total, [](C a, C b) { return a + b; });
      i64 m = m0 + (Decodes ? min(row(i), rows - 1) : row(i));
      if constexpr (is_fp8<Cache>) {
#pragma unroll
        for (C &sum : acc[i]) sum *= job.v_scale.of(kv);
      }
      if (Decodes && p.split.splits.value > 1) {
        C *to = p.split.at(batch, head_of(m), query_of(m), split);
#pragma unroll
        for (int j = 0; j < thread_columns; ++j)
          if (row(i) < rows && column(j / width * width) < columns) to[column0 + column(j)] = acc[i][j];
        if (row(i) < rows && column0 + lane() == 0) store_run(to + p.split.pitch - 2, Vec<C, 2>{row_max[i], total});
        continue;
      }
      if constexpr (Job::extended)
        total =
            job.finish_row(row_max[i], total, batch, head_of(m), query_of(m), row(i) < rows && column0 + lane() == 0);
      T *to = job.out.at(batch, head_of(m), query_of(m), column0);
#pragma unroll
      for (int j = 0; j < thread_columns; ++j)
        if (row(i) < rows && column(j) < columns)
          to[column(j) * job.out.column] = convert<T>(total == 0 ? 0 : divide(acc[i][j], total));
    }
  }
};

}  // namespace gk
