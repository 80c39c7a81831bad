package elementwise

import (
	"fmt"
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// Map is a formula to apply at each index on the GPU.
type Map struct {
	Name    string
	Formula string       // a struct with a static apply
	Prelude string       // the source that defines it, unless common/operand.cuh does
	Compute tensor.DType // what it takes and returns

	// Promoted rounds each input that has axes to the output's type first, as torch does.
	Promoted bool

	fixed *tiling // of a textbook variant; the default's is tuned
}

// tiling is how the elements are assigned to threads.
type tiling struct {
	threads, width, unroll int64
	gridStride             bool
}

// Plan adds the launch that writes out. The inputs broadcast to its shape.
func (m Map) Plan(b *ops.Builder, out ops.View, in ...ops.Arg) {
	views, widest := []ops.View{out}, out.Type.Size()
	for _, arg := range in {
		views = append(views, arg.With(arg.BroadcastTo(out.Shape)))
		if !single(arg) {
			widest = max(widest, arg.Type.Size())
		}
	}
	loops := ops.NewLoops(-1, views...)
	loops.Vector = ops.Alignment / widest
	if m.fixed != nil {
		loops.Vector = m.fixed.width
	}
	flat := loops.Dense(0)
	for i, arg := range in {
		flat = flat && (single(arg) || loops.Dense(1+i) || (m.fixed == nil && periodic(loops, 1+i)))
	}
	if flat {
		m.planFlat(b, loops, in)
	} else {
		m.planStrided(b, loops, in)
	}
}

// single reports whether one value stands for all of an input.
func single(arg ops.Arg) bool { return arg.Bytes() == arg.Type.Size() }

// periodic reports whether an input is one row for all, such as a bias, whose length or address would keep the strided kernel
// from vector accesses. The flat kernel gathers it, and stays vectorised on the other arrays.
func periodic(loops ops.Loops, view int) bool {
	return slices.Equal(loops.Strides[view], []int64{0, loops.Views[view].Type.Size()}) &&
		loops.Access(0) != ops.Aligned && ops.Index(loops.Shape.Count()) == "u32"
}

func (m Map) planFlat(b *ops.Builder, loops ops.Loops, in []ops.Arg) {
	span := ops.NewSpan(loops.Views[0], loops.Vector)
	access := make([]ops.Access, len(in))
	for i, arg := range in {
		switch {
		case single(arg):
			access[i] = ops.Repeated
		case loops.Dense(1 + i):
			access[i] = span.Access(arg.View, 1)
		default:
			access[i] = ops.Periodic
		}
	}
	if slices.Contains(access, ops.Shifted) {
		span = span.Inset()
	}
	t := m.tile(b, loops.Vector, 512, 1)
	kernel, params := m.kernel("flat", "ElementwiseFlat", loops.Views[0], "out", t.width, in, access)
	t.launch(b, kernel, span.Vectors, params.Span("span", span).Divisor("period", loops.Width()))
}

func (m Map) planStrided(b *ops.Builder, loops ops.Loops, in []ops.Arg) {
	unroll, tiled := int64(1), false
	if m.fixed == nil {
		if axis := transposedAxis(loops); axis >= 0 && loops.Shape.Count()/loops.Width() >= tileRows {
			loops.Walk, tiled = loops.WithInnermost(axis).WithInnermost(loops.Rank()-2), true
		}
		// Narrow the vectors until the output takes them whole: lanes that each scatter a vector waste sectors.
		for loops.Access(0) != ops.Aligned {
			loops.Vector /= 2
			unroll = 4
		}
	}
	access := make([]ops.Access, len(in))
	for i := range in {
		access[i] = loops.Access(1 + i)
	}
	if loops.KernelRank() > 4 {
		unroll = 1 // the indices alone fill the registers
	}
	t := m.tile(b, loops.Vector, 512, unroll)
	kernel, params := m.kernel("strided", "ElementwiseStrided", loops.Views[0], "out", t.width, in, access)
	kernel.Config.With(ops.Config{"Rank": loops.KernelRank(), "Index": ops.Index(loops.Iterations()), "OutAccess": loops.Access(0), "Tiled": tiled})
	t.launch(b, kernel, loops.Iterations(), params.Walk("walk", loops).Divisor("per_32_rows", tileRows*ops.CeilDiv(loops.Width(), loops.Vector)))
}

// planPair is [Map.Plan] for a formula with two results, or more, of one type and shape.
func (m Map) planPair(b *ops.Builder, in []ops.Arg, out ...ops.View) {
	views, first := slices.Clone(out), out[0]
	for _, arg := range in {
		views = append(views, arg.With(arg.BroadcastTo(first.Shape)))
	}
	loops := ops.NewLoops(-1, views...)
	loops.Vector = ops.Alignment / first.Type.Size()
	for i := range out {
		for loops.Access(i) != ops.Aligned {
			loops.Vector /= 2
		}
	}
	access := make([]ops.Access, len(in))
	for i := range in {
		access[i] = loops.Access(len(out) + i)
	}
	threads := b.Threads(128 + 384*ops.Bit(loops.Vector == 1)) // or blocks could not start quickly enough
	kernel, params := m.kernel("pair", "ElementwisePair", first, "first", loops.Vector, in, access)
	kernel.Config.With(ops.Config{"Threads": threads, "Rank": loops.KernelRank(), "Index": ops.Index(loops.Iterations()), "Results": len(out)})
	for _, other := range out[1:] {
		params.Address("others", other)
	}
	b.Launch(kernel, ops.Grid(loops.Iterations(), threads, threads), params.Walk("walk", loops))
}

// tileRows is the height of the tiles in elementwise/strided.cuh.
const tileRows = 32

// transposedAxis returns an outer loop along which a gathered input is consecutive, as a transposed one is, or -1.
func transposedAxis(loops ops.Loops) int {
	for view, v := range loops.Views {
		if size := v.Type.Size(); view > 0 && loops.Inner(view) != 0 && loops.Inner(view) != size {
			if axis := slices.Index(loops.Strides[view], size); axis >= 0 {
				return axis
			}
		}
	}
	return -1
}

func (m Map) tile(b *ops.Builder, width, threads, unroll int64) tiling {
	if m.fixed != nil {
		return *m.fixed
	}
	return tiling{threads: b.Threads(threads), width: width, unroll: b.Unroll(unroll)}
}

// kernel returns what all three designs' arguments and parameters begin with. field is the name of the first result.
func (m Map) kernel(name, design string, out ops.View, field string, width int64, in []ops.Arg, access []ops.Access) (ops.Kernel, *ops.Params) {
	params := new(ops.Params).Address(field, out)
	inputs := make([]any, len(in))
	for i, arg := range in {
		stored, via, how := arg.Type, m.Compute, access[i]
		if m.Promoted && arg.Rank() > 0 {
			via = out.Type
		}
		if arg.IsNumber() {
			stored, how = m.Compute, ops.Immediate
			params.Number("in", arg, m.Compute)
		} else {
			params.Address("in", arg.View)
		}
		inputs[i] = ops.Template("Input", i, stored, via, how)
	}
	return ops.Kernel{
		Name: fmt.Sprintf("%s_%s_%sx%d", m.Name, name, out.Type.Short(), width), Header: "elementwise/" + name + ".cuh", Prelude: m.Prelude, Design: design,
		Config: ops.Config{"Formula": m.Formula, "Compute": m.Compute, "Out": out.Type, "VectorWidth": width, "Inputs": ops.Template("InputList", inputs...)},
	}, params
}

func (t tiling) launch(b *ops.Builder, k ops.Kernel, vectors int64, params *ops.Params) {
	k.Config.With(ops.Config{"Threads": t.threads, "Unroll": t.unroll, "GridStride": t.gridStride})
	geometry := ops.Grid(vectors, t.threads*t.unroll, t.threads)
	if t.gridStride {
		resident := b.GPU.SMs * max(b.GPU.ThreadsPerSM/t.threads, 1)
		geometry.Grid[0] = min(geometry.Grid[0], resident)
	}
	b.Launch(k, geometry, params)
}
