package attention

import (
	"fmt"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// This file plans a ragged batch, whose lengths only the device knows. There each sequence goes, by its number of queries, to
// a kernel for decoding or to one for prefill.

const (
	fewQueries       = 16       // a sequence with no more is decoded
	swizzleRows      = 8        // a box of TMA's has whole swizzle patterns
	spareForPartials = 12 << 20 // of scratch, however small the result is
	spareForCopies   = 3 << 20
	tileSlotBytes    = 32 // of a TileList
)

func (j job) countsIn32Bits() bool {
	return max(j.sequences, j.pages(), j.keys(), j.pageSize(), j.queries()*j.heads()) <= maxLength
}

// onlyDecodes reports whether the default needs no kernel for prefill: no sequence can have many queries unless another is
// empty, or all the queries together cannot fill the GPU without a split of their keys.
func (j job) onlyDecodes(gpu *driver.Properties) bool {
	few := j.queries()-j.sequences < fewQueries || (j.visibleKeys() >= 1024 && 4*j.heads()*ops.CeilDiv(j.queries(), 64) <= gpu.SMs)
	return few && !j.sameOffsets
}

// raggedRefusal completes [job.refusal]. To copy keys that are not aligned would cost by their capacity, and not by their use.
func (j job) raggedRefusal(variant ops.Variant) string {
	aligned := ops.TMAAligned(j.k) && ops.TMAAligned(j.v)
	switch {
	case j.paged() && j.pages() == 0:
		return "needs at least one page"
	case !aligned && (j.paged() || j.k.Bytes()+j.v.Bytes() > 2*j.out.Bytes()+spareForCopies):
		return "needs the rows of these keys and values to be contiguous and aligned to 16 bytes"
	case variant == wgmma && j.paged() && !j.fp8() && j.pageSize()%swizzleRows != 0:
		return fmt.Sprintf("needs a page size that is a multiple of %d, but it is %d", swizzleRows, j.pageSize())
	}
	return ""
}

// typicalPrefill returns the dense job by which the tiling is chosen. Beside keys of their own, short sequences go elsewhere.
func (j job) typicalPrefill() job {
	switch {
	case j.ragged == nil:
		return j
	case j.sameOffsets:
		return j.inEqualSequences(max(j.sequences, 1))
	}
	return j.inEqualSequences(max(min(j.sequences, j.queries()/256), 1))
}

// withSequences completes the parameters of a RaggedJob.
func (j job) withSequences(p *ops.Params) *ops.Params {
	indices := func(v ops.View) *ops.Params { return j.withVector(new(ops.Params), v, "data", "step", "size") }
	return p.Int("sequences", j.sequences).Struct("q_offsets", indices(j.qOffsets)).Struct("k_offsets", indices(j.kOffsets)).
		Matrix("table", j.orOut(j.table)).Int("pages", j.pages()).Divisor("page_size", max(j.pageSize(), 1))
}

// planRagged plans a variant on tensor cores. The default adds decoding to its prefill, as the part "decode".
func (j job) planRagged(b *ops.Builder, variant ops.Variant) (err error) {
	if variant == decode {
		return j.planStreamK(b, j.queries(), present(j.qOffsets))
	}
	var decodeQueries int64
	if b.Variant == ops.Default && !j.sameOffsets {
		decodeQueries = b.Knob("decode_queries", fewQueries, 1, 1024)
	}
	if variant == wgmma {
		err = j.planWgmma(b, decodeQueries)
	} else {
		err = j.planRaggedMma(b, decodeQueries)
	}
	if err != nil || decodeQueries == 0 {
		return err
	}
	return b.Part(string(decode), func(b *ops.Builder) error { return j.planStreamK(b, decodeQueries, false) })
}

// newTileList returns a TileList in scratch.
func newTileList(b *ops.Builder, slots, heads int64) *ops.Params {
	memory := b.Scratch(tensor.Dense(tensor.Uint8, tensor.Shape{1 + slots, tileSlotBytes}, nil))
	return new(ops.Params).Address("counts", memory).Address("slots", memory.Moved(tileSlotBytes)).Divisor("heads", heads)
}

// planTileList adds the launch that lists the work tiles of the sequences with more than decodeQueries. A tile has so many rows
// of one of so many heads, which are the query heads or the KV heads. It returns the TileList, and the most that it can hold.
func (j job) planTileList(b *ops.Builder, tileRows, heads, decodeQueries int64) (list *ops.Params, workTiles int64) {
	rowsPerQuery := j.heads() / heads
	slots := min(j.queries()*rowsPerQuery, j.queries()*rowsPerQuery/tileRows+max(j.sequences, 1))
	list = newTileList(b, slots, heads)
	keysInL2 := b.Knob("keys_in_l2", max(l2ForKeys(b.GPU)/((j.dim()+j.valueDim())*j.k.Type.Size()), 1), 1, maxLength)
	j.softcap, j.dropout = ops.Arg{}, ops.Arg{} // which would only make another kernel
	b.Launch(j.kernel("schedule", "tile_list", "AttentionSchedule", nil), ops.Grid(min(j.queries()*j.heads(), 64*b.GPU.SMs), 64, 256),
		new(ops.Params).Struct("job", j.params()).Struct("list", list).Divisor("tile_rows", tileRows).Int("rows_per_query", rowsPerQuery).
			Int("decode_queries", decodeQueries).Int("keys_in_l2", keysInL2))
	return list, slots * heads
}

func (j job) planRaggedMma(b *ops.Builder, decodeQueries int64) error {
	t := j.chooseWarps(b.GPU, mma).withKnobs(b)
	if err := j.settleStages(b, &t); err != nil {
		return err
	}
	list, workTiles := j.planTileList(b, 16*t.warpsM, j.kvHeads(), decodeQueries)
	g := ops.Grid(workTiles, 1, 32*j.warps(t))
	g.Shared = j.warpSharedBytes(t)
	b.Launch(j.kernel(mma, "ragged_mma", "AttentionRaggedMma", j.warpConfig(b, t, j.visibleKeys(), false)), g,
		new(ops.Params).Struct("job", j.params()).Struct("list", list))
	return nil
}

// planStreamK decodes the sequences of up to decodeQueries. If it fills, it also writes the rows that are in no sequence.
func (j job) planStreamK(b *ops.Builder, decodeQueries int64, fills bool) error {
	typical := j.inEqualSequences(max(j.sequences, 1))
	if typical.queries() > decodeQueries || (decodeQueries < j.queries() && j.queries()%typical.batch() != 0) {
		typical.q.Shape[lengthAxis] = 1 // beside prefill, and not a draft of a few tokens for each sequence
	}
	t := j.fitted(b.GPU, typical.chooseWarps(b.GPU, decode)).withKnobs(b)
	if err := j.settleStages(b, &t); err != nil {
		return err
	}
	_, headDimV := j.padded()
	rows, pitch := min(16*t.warpsM, decodeQueries*j.group()), headDimV+8
	if !present(j.qOffsets) {
		rows = min(rows, j.group())
	}
	affordable := (spareForPartials + j.out.Bytes()) / (j.kvHeads() * 2 * rows * pitch * 4)
	const reserved = 1024 // of an SM's shared memory, for each block
	fitting := (b.GPU.SharedPerBlock + reserved) / (j.warpSharedBytes(t) + reserved)
	blocksPerSM := b.Knob("blocks_per_sm", max(min(fitting, 2, mostWarps/j.warps(t), affordable*j.kvHeads()/b.GPU.SMs), 1), 1, min(fitting, 4))
	workers := b.Knob("workers", max(min(blocksPerSM*b.GPU.SMs/j.kvHeads(), affordable), 1), 1, 4096)
	continued, partials := b.Scratch(tensor.Dense(tensor.Int32, tensor.Shape{workers, 5}, nil)), j.out
	if workers > 1 {
		partials = b.Scratch(tensor.Dense(tensor.Float32, tensor.Shape{j.kvHeads(), workers, 2, rows, pitch}, nil))
	}
	split := new(ops.Params).Address("continued", continued).Address("partials", partials).Int("workers", workers).Int("rows", rows).Int("pitch", pitch)

	const stepKeys = 16
	g := ops.Grid(workers*j.kvHeads(), 1, 32*j.warps(t))
	g.Shared = max(j.warpSharedBytes(t), b.GPU.SharedForAtMost(blocksPerSM))
	b.Launch(j.kernel(decode, "stream_k", "AttentionStreamK", j.warpConfig(b, t, j.visibleKeys(), true).With(ops.Config{"BlocksPerSM": blocksPerSM})), g,
		new(ops.Params).Struct("job", j.params()).Struct("split", split).Int("decode_queries", decodeQueries).
			Int("prologue_steps", b.Knob("prologue_keys", 128, stepKeys, 4096)/stepKeys).Int("least_share", b.Knob("least_keys", 128, stepKeys, 1<<20)/stepKeys).
			Int("prefetch_keys", b.Knob("prefetch_keys", 1+128, 1, 1024)-1))
	if workers > 1 || fills {
		threads := b.Knob("merge_threads", 64, ops.WarpSize, 256) // few, so that they can wait beside the blocks that decode
		b.Launch(j.kernel("merge", "stream_k", "AttentionStreamKMerge", ops.Config{"Threads": threads}), ops.Grid(workers*j.kvHeads(), 1, threads),
			new(ops.Params).Struct("job", j.params()).Struct("split", split).Divisor("vectors", ops.CeilDiv(j.valueDim(), 4)).Bool("fills", fills))
	}
	return nil
}
