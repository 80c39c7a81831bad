package rows

import (
	"fmt"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// route is how a tile reaches memory, as in kernels/common/row_tile.cuh.
type route string

const (
	direct    route = "direct"
	staged    route = "staged"
	scattered route = "scattered"
	across    route = "across"
)

// matrices returns out, x, sum and residual. x stands in for the last two where the call has none.
func (j job) matrices() []ops.View {
	if present(j.residual) {
		return []ops.View{j.out, j.x, j.sum, j.residual}
	}
	return []ops.View{j.out, j.x, j.x, j.x}
}

func (j job) width() int64 { return j.x.Shape[j.axis] }

// held returns the type in which a row waits between its passes.
func (j job) held() tensor.DType { return j.matrices()[3].Type }

// rows returns the loops over every other axis.
func (j job) rows() ops.Loops {
	views := j.matrices()
	for i, v := range views {
		views[i] = v.With(v.Without(j.axis))
	}
	return ops.NewLoops(-1, views...)
}

// begin returns the RowJob of kernels/common/row_job.cuh, and its parameters.
func (j job) begin(rows ops.Loops) (string, *ops.Params) {
	params, steps := new(ops.Params).Address(j.matrices()...), []int64{}
	for _, v := range j.matrices() {
		steps = append(steps, v.Strides[j.axis]/v.Type.Size())
	}
	for _, v := range []ops.View{j.weight, j.bias} {
		if !present(v) {
			v = j.x
		}
		params.Address(v)
		steps = append(steps, v.Strides[0]/v.Type.Size())
	}
	typeOf := func(v ops.View) any {
		if present(v) {
			return v.Type
		}
		return "Absent"
	}
	return ops.Template("RowJob", fmt.Sprintf(j.formula, j.x.Type.Short()), j.x.Type, typeOf(j.residual), typeOf(j.weight),
			typeOf(j.bias), rows.KernelRank(), ops.Index(rows.Runs())),
		params.Int(steps...).Number(j.number, j.x.Type.Compute()).Int(j.width()).Walk(rows)
}

func (j job) planGPU(b *ops.Builder) error {
	rows := j.rows()
	if b.Variant == multipass {
		threads := b.Threads(256)
		design, params := j.begin(rows)
		b.Launch(ops.Kernel{Name: j.name + "_multipass_" + j.x.Type.Short(), Header: "rows_multipass.cuh",
			Design: "RowsMultipass", Args: []any{design, threads}}, ops.Line(min(rows.Runs(), ops.MaxGridX), 1, threads), params)
		return nil
	}
	// A norm's bits must not depend on its layout, so only softmax turns its threads across the rows.
	turned := j.takesDim() && j.width() > 1 && j.out.Strides[j.axis] != j.out.Type.Size() && rows.Width() >= 8 &&
		rows.Inner(0) == j.out.Type.Size()
	t, err := newTiling(b, j.width(), j.held(), turned)
	if err != nil {
		return err
	}
	how := across
	if !turned {
		how = j.route(b, t, rows)
	}
	if t.parts == t.cluster {
		j.launch(b, t, how, rows, "whole", j.x)
		return nil
	}
	const summaryFields = 4 // the most that any formula has
	summaries := b.Scratch(tensor.Dense(j.x.Type.Compute(), tensor.Shape{rows.Runs(), t.parts, summaryFields}, nil))
	j.launch(b, t, how, rows, "summarising", summaries)
	j.launch(b, t, how, rows, "mapping", summaries)
	return nil
}

// aligned reports whether every run of a view's rows can be moved whole.
func aligned(v ops.View, axis int, run int64) bool {
	unit := ops.Unit(run * v.Type.Size())
	return consecutive(v, axis) && v.Phase%unit == 0 && v.Without(axis).StridesDivide(unit)
}

func consecutive(v ops.View, axis int) bool {
	return v.Shape[axis] == 1 || v.Strides[axis] == v.Type.Size()
}

func (j job) route(b *ops.Builder, t tiling, rows ops.Loops) route {
	canStage := j.stagedBytes(t) <= b.GPU.SharedPerBlock-8<<10 // beside the summaries
	isAligned := true
	for i, v := range j.matrices() {
		isAligned = isAligned && aligned(v, j.axis, t.run)
		// What a block stages must be consecutive: a piece of one row, or whole rows that lie end to end.
		canStage = canStage && (t.threads == t.rowThreads || (t.parts == 1 && rows.Sequential(i, j.width()*v.Type.Size())))
	}
	// With four arrays in flight, short rows that end halfway through a sector are slow to move directly.
	splitsSectors := present(j.residual) && t.rowThreads < ops.WarpSize && j.width()/t.run%2 != 0
	switch {
	case !isAligned:
		return scattered
	case canStage && b.Switch("staged", t.run == 1 || splitsSectors):
		return staged
	}
	return direct
}

// spread returns how many rows apart the rows of one warp should be, to lie on different banks of shared memory.
func (j job) spread(t tiling) int64 {
	runs, span := j.width()/t.run, t.rowThreads
	if t.run*j.x.Type.Size() == 2 {
		span *= 2 // a row may start in the middle of a word
	}
	if t.rowThreads >= ops.WarpSize {
		return 1
	}
	warps := t.threads / ops.WarpSize
	return max(min(span/(runs&-runs), warps&-warps), 1)
}

func (j job) stagedBytes(t tiling) int64 {
	bytes := t.threads*t.runs*t.run*j.x.Type.Size() + ops.Alignment
	if present(j.residual) {
		bytes += t.threads*t.runs*t.run*j.residual.Type.Size() + ops.Alignment
	}
	return bytes
}

// ahead returns how many elements ahead of itself a block prefetches, or zero.
func (j job) ahead(b *ops.Builder, t tiling, how route, rows ops.Loops) int64 {
	tuned := int64(2048) // much more, and L2 drops lines before they are used
	switch {
	case !present(j.residual):
	case how == staged && j.held().Size() == 2:
		tuned = 1024
	case how == direct && t.runs > 4:
		tuned = 1
	default:
		tuned = 512
	}
	kib := b.Knob("prefetch_kib", tuned, 1, 1<<16) // 1 turns it off
	for _, i := range []int{1, 3} {
		if v := j.matrices()[i]; kib == 1 || !consecutive(v, j.axis) || !rows.Sequential(i, j.width()*v.Type.Size()) {
			return 0
		}
	}
	return kib << 10 / j.held().Size()
}

func (j job) launch(b *ops.Builder, t tiling, how route, rows ops.Loops, phase string, summaries ops.View) {
	weights := ops.Aligned
	for _, v := range []ops.View{j.weight, j.bias} {
		if present(v) && !aligned(v, 0, t.run) {
			weights = ops.Gathered
		}
	}
	geometry := ops.Line(rows.Runs(), t.threads/t.rowThreads, t.threads)
	geometry.Grid[0] *= t.parts
	if t.cluster > 1 {
		geometry.Cluster = t.cluster
	}
	spread := int64(1)
	if how == staged {
		geometry.Shared, spread = j.stagedBytes(t), j.spread(t)
	}
	var fewRows int64
	if geometry.Grid[0] <= 2*b.GPU.SMs {
		fewRows = 1
	}
	design, params := j.begin(rows)
	// Packing costs instructions, and pays where too few blocks would otherwise fit to hide each other's waits.
	pack, crowded := int64(1), !present(j.residual) && t.runs > 32 && (t.threads > 128 || t.cluster > 1)
	crowded = crowded || (j.held() == tensor.Float16 && present(j.residual) && t.runs > 52) // it would spill
	if how == staged && t.run*j.held().Size() == 2 && t.runs%2 == 0 && b.Switch("packed", crowded) {
		pack = 2
	}
	resident := b.Knob("resident", t.resident(j, how, pack), 1, 32)
	b.Launch(ops.Kernel{
		Name: fmt.Sprintf("%s_%s_%s_%s", j.name, phase, how, j.x.Type.Short()), Header: "rows_on_chip.cuh", Design: "RowsOnChip",
		Args: []any{design, t.threads, t.rowThreads, t.run, t.runs, t.sure, how, spread, pack, weights, t.cluster, phase,
			min(resident, b.GPU.ThreadsPerSM/t.threads, 16)},
	}, geometry, params.Int(t.parts, t.share).Address(summaries).Int(fewRows, j.ahead(b, t, how, rows)))
}
