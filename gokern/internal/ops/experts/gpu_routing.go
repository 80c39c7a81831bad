package experts

import (
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/tensor"
)

// This file plans the kernels round the products: those that sort pairs, list tiles and add up each token's rows.

// tileList is the TileList of kernels/experts/tile_list.cuh, for so many rows and experts.
type tileList struct {
	ops.View
	rows, experts    int64
	tileRows, groupM int64
}

const leastTileRows = 8

// newTileList has room for tiles of any height.
func newTileList(b *ops.Builder, rows, experts int64) tileList {
	l := tileList{rows: rows, experts: experts}
	l.View = b.Scratch(tensor.Dense(tensor.Int32, tensor.Shape{1 + l.most(leastTileRows), 4}, nil))
	return l
}

func (l tileList) of(tileRows, groupM int64) tileList {
	l.tileRows, l.groupM = tileRows, groupM
	return l
}

func groupM(b *ops.Builder, tileRows int64) int64 {
	return b.Knob("group_m", max(2048/tileRows, 1), 1, 1024)
}

// isOf reports whether it has been written for a product with such tiles.
func (l tileList) isOf(b *ops.Builder, tileRows int64) bool {
	return l.tileRows == tileRows && l.groupM == groupM(b, tileRows)
}

// most returns the most row tiles that any routing can need.
func (l tileList) most(tileRows int64) int64 {
	return (l.rows + min(l.experts, l.rows)*(tileRows-1)) / tileRows
}

// load returns the rows of each expert that has any, and likely the row tiles, if all are chosen alike.
func (l tileList) load() int64 { return ops.CeilDiv(l.rows, min(l.experts, l.rows)) }

func (l tileList) likely(tileRows int64) int64 {
	return min(l.experts, l.rows) * ops.CeilDiv(l.load(), tileRows)
}

func (l tileList) writer() *ops.Params {
	return new(ops.Params).Address("list", l.View).Divisor("tile_rows", l.tileRows).Divisor("group_m", l.groupM)
}

func offsetsParams(offsets ops.View, rows int64) *ops.Params {
	return new(ops.Params).Address("data", offsets).Stride("step", offsets, 0).Int("experts", offsets.Shape[0]-1).Int("rows", rows)
}

// fromOffsets writes the list, and fills the rows of out that it leaves.
func (l tileList) fromOffsets(b *ops.Builder, offsets, out ops.View) {
	b.Launch(ops.Kernel{
		Name: "list_tiles_" + out.Type.Short(), Header: "experts/offsets.cuh", Design: "ListTiles",
		Config: ops.Config{"Element": out.Type, "Key": offsets.Type},
	}, ops.Grid(min(out.Count(), 2*b.GPU.SMs<<15), 1<<15, 256),
		new(ops.Params).Struct("offsets", offsetsParams(offsets, l.rows)).Struct("tiles", l.writer()).Matrix("out", out).Int("width", out.Shape[1]))
}

// routing is the pairs' experts, and the results of sorting them, which are dense.
type routing struct {
	keys                      ops.View
	experts                   int64
	offsets, order, positions ops.View
}

func (r routing) sort(b *ops.Builder, list tileList) {
	const unit, mostChunks, room = 128, 64, 40 << 10 // a warp's run is a multiple of unit
	pairs, bins := r.keys.Count(), r.experts+1
	// A warp for each run, and for each 32 bins.
	warps := min(ops.PowerOfTwo(ops.CeilDiv(max(pairs, 4*bins), unit)), 16)
	for warps*bins*4 > room {
		warps /= 2
	}
	run := ops.RoundUp(ops.CeilDiv(pairs, mostChunks*warps), unit)
	if pairs <= 4*unit*warps { // a second launch would cost more than it saves
		run = ops.RoundUp(ops.CeilDiv(pairs, warps), unit)
	}
	g := ops.Grid(pairs, warps*run, warps*ops.WarpSize)
	g.Shared = warps * bins * 4
	histograms := b.Scratch(tensor.Dense(tensor.Int32, tensor.Shape{g.Grid[0], bins}, nil))
	launch := func(name string, counting bool) {
		b.Launch(ops.Kernel{
			Name: name, Header: "experts/sort.cuh", Design: "SortByExpert", Config: ops.Config{"Key": r.keys.Type, "Warps": warps, "Counting": counting},
		}, g, new(ops.Params).Matrix("keys", r.keys).Divisor("top_k", r.keys.Shape[1]).Int("pairs", pairs).Int("experts", r.experts).Int("run", run).
			Address("histograms", histograms).Address("offsets", r.offsets).Address("order", r.order).Address("positions", r.positions).
			Struct("tiles", list.writer()))
	}
	if g.Grid[0] > 1 {
		launch("moe_count", true)
	}
	launch("moe_sort", false)
}

// denseResults returns results that are dense, in scratch where they were not, and a function that copies those back.
func denseResults(b *ops.Builder, out []ops.View) (own []ops.View, copies func()) {
	var apart []int
	for i, v := range out {
		if dense := tensor.Dense(v.Type, v.Shape, nil); !dense.SameElements(v.Layout) {
			v, apart = b.Scratch(dense), append(apart, i)
		}
		own = append(own, v)
	}
	return own, func() {
		for _, i := range apart {
			elementwise.Copy(b, out[i], own[i])
		}
	}
}

// vectorWidth returns the elements of 16 bytes, if those divide the width and the views' rows are aligned to them, or else 1.
func vectorWidth(width int64, views ...ops.View) int64 {
	vector := ops.Alignment / views[0].Type.Size()
	for _, v := range views {
		if v.Present() && (width%vector != 0 || !ops.InVectors(v, vector)) {
			return 1
		}
	}
	return vector
}

// combine may lack the weights and the residual.
func (r routing) combine(b *ops.Builder, out, rows, weights, residual ops.View) {
	tokens, topK, vector := out.Shape[0], r.keys.Shape[1], vectorWidth(out.Shape[1], out, rows, residual)
	// With few tokens latency counts, and with many occupancy.
	unroll := b.Unroll(4 << ops.Bit(out.Count()/vector <= 512*b.GPU.SMs))
	b.Launch(ops.Kernel{
		Name: "moe_combine_" + out.Type.Short(), Header: "experts/combine.cuh", Design: "Combine",
		Config: ops.Config{
			"Element": out.Type, "Key": r.keys.Type, "Weight": weights.Or(out).Type, "Weighted": weights.Present(), "HasResidual": residual.Present(),
			"Width": vector, "Unroll": min(ops.PowerOfTwo(max(topK, 1)), unroll), "Index": ops.Index(out.Count()/vector + 128),
		},
	}, ops.Grid(out.Count()/vector, 128, 128), new(ops.Params).Matrix("out", out).Matrix("rows", rows).Matrix("residual", residual.Or(out)).
		Matrix("keys", r.keys).Matrix("positions", r.positions).Matrix("weights", weights.Or(out)).
		Int("tokens", tokens).Int("top_k", topK).Int("experts", r.experts).Divisor("vectors", out.Shape[1]/vector))
}
