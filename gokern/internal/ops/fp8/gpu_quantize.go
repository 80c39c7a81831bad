package fp8

import (
	"fmt"
	"maps"
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/tensor"
)

const (
	runLength  = 8 // the elements that a thread takes at a time
	mostUnroll = 4
	widestRow  = ops.MaxThreads * mostUnroll * runLength // that a block holds in registers
)

// pass is the Pass of kernels/fp8/quantize_tiles.cuh.
type pass string

func (q quantizing) planGPU(b *ops.Builder) error {
	width := q.x.Shape[q.x.Rank()-1]
	if q.x.Rank() == 1 || q.x.Shape[q.x.Rank()-2] == 1 {
		q.block[0] = 1
	}
	inRows := q.block[0] == 1 && q.block[1] != 1 && q.x.Count()/width <= ops.MaxCoordinate
	// The operands of a norm or a gate take the registers of as many values again, and more if they come one by one.
	a := &arranger{workspace: onGPU{b}, denseRows: true}
	if !inRows || q.x.Type == tensor.Float64 || width > widestRow>>ops.Bit(q.x.Type == tensor.Float32 || q.from == rms || !q.inVectors()) {
		q = q.unfused(a)
	}
	if wide := q.x; wide.Type == tensor.Float64 {
		q.x = a.temporary(tensor.Float32, wide.Shape)
		a.copy(q.x, wide)
	}
	if q = q.arranged(a); inRows && width <= widestRow {
		q.planRows(b)
	} else {
		q.planTiles(b)
	}
	a.finish()
	return nil
}

// inVectors reports whether every run is one access.
func (q quantizing) inVectors() bool {
	return q.x.Shape[q.x.Rank()-1]%runLength == 0 && !slices.ContainsFunc([]ops.View{q.x, q.other, q.weight, q.codes, q.sum}, func(v ops.View) bool {
		return v.Present() && !ops.InVectors(v, min(runLength, ops.Alignment/v.Type.Size()))
	})
}

// matrices appends a Matrices, whose stride is zero along any axis of length one.
func matrices(p *ops.Params, name string, v ops.View) {
	v.Layout = v.BroadcastTo(v.Shape)
	p.Struct(name, new(ops.Params).Address("data", v).Stride("matrix", v, 0).Stride("row", v, 1).Stride("column", v, 2))
}

func (q quantizing) kernel(design, name string, config ops.Config) ops.Kernel {
	return ops.Kernel{
		Name: fmt.Sprintf("%s_%s_%s", q.name, name, q.x.Type.Short()), Header: "fp8/quantize_" + name + ".cuh", Design: design,
		Config: config.With(ops.Config{"Element": q.x.Type, "Fp8": q.codes.Type, "Vectors": q.inVectors()}),
	}
}

func (q quantizing) planRows(b *ops.Builder) {
	count, width := q.x.Shape[0]*q.x.Shape[1], q.x.Shape[2]
	runs := ops.CeilDiv(width, runLength)
	// Few rows are spread over more threads, since all that counts is how soon one is done.
	unroll := min(ops.CeilDiv(runs, ops.WarpSize), mostUnroll>>ops.Bit(q.other.Present()), max(count/b.GPU.SMs, 1))
	unroll = b.Knob("unroll", max(unroll, ops.CeilDiv(runs, ops.MaxThreads)), 1, 2*mostUnroll)
	unroll = max(unroll, ops.CeilDiv(runs, ops.MaxThreads))
	team := ops.RoundUp(ops.CeilDiv(runs, unroll), min(ops.PowerOfTwo(runs), ops.WarpSize))
	threads := team
	if team <= ops.WarpSize {
		threads = 128
	}
	p, offset := new(ops.Params), q.offset.OrZero()
	matrices(p, "codes", q.codes)
	matrices(p, "scales", q.scales)
	matrices(p, "sum", q.sum.Or(q.x))
	matrices(p, "x", q.x)
	matrices(p, "other", q.other.Or(q.x))
	matrices(p, "weight", q.weight.Or(q.x))
	p.Number("eps", q.eps.OrZero(), tensor.Float32).Number("offset", offset, tensor.Float32)
	b.Launch(q.kernel("QuantizeRows", "rows", ops.Config{
		"From": q.from, "Activation": matmul.ActivationFormula(q.activation, q.x.Type), "Grouped": q.scales.Shape[2] > 1,
		"HasOther": q.other.Present(), "Other": q.other.Or(q.x).Type, "HasWeight": q.weight.Present(), "Weight": q.weight.Or(q.x).Type,
		"Threads": threads, "Team": team, "Unroll": unroll,
	}), ops.Grid(count, threads/team, threads), p.Int("count", count).Int("width", width).Divisor("rows", q.x.Shape[1]))
}

func (q quantizing) planTiles(b *ops.Builder) {
	passes, largest := []pass{"only_pass"}, q.scales
	if sides := q.sides(); max(sides[0], sides[1]) > blockSide {
		passes, largest = []pass{"measuring", "applying"}, b.Zeroed(4*q.scales.Count()).With(tensor.Dense(tensor.Float32, q.scales.Shape, nil))
	}
	tiles := ops.NewTileScheduler(q.x.Shape, blockSide, blockSide, 1)
	config := ops.Config{"AcrossRows": q.block[0] != 1, "AcrossColumns": q.block[1] != 1}
	for _, step := range passes {
		p := new(ops.Params)
		matrices(p, "codes", q.codes)
		matrices(p, "scales", q.scales)
		matrices(p, "largest", largest)
		matrices(p, "x", q.x)
		b.Launch(q.kernel("QuantizeTiles", "tiles", maps.Clone(config).With(ops.Config{"Step": step})), ops.Grid(tiles.Count(), 1, 256),
			p.Int("m", q.x.Shape[1]).Int("k", q.x.Shape[2]).TileScheduler("tiles", tiles))
	}
}
