package loss

import (
	"cmp"
	"fmt"
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/tensor"
)

type onGPU struct {
	*ops.Builder
	parts map[string]*ops.Builder
	err   error
}

// part returns the one part of a name, so that a knob such as x_grad.tile_n reaches every chunk.
func (g *onGPU) part(name string) *ops.Builder {
	if g.parts[name] == nil {
		_ = g.Part(name, func(b *ops.Builder) error { g.parts[name] = b; return nil })
	}
	return g.parts[name]
}

func (g *onGPU) scratch(t tensor.DType, shape ...int64) ops.View {
	return g.Scratch(tensor.Dense(t, slices.Clone(shape), nil))
}

func (g *onGPU) copy(to, from ops.View) { elementwise.Copy(g.Builder, to, from) }

func (g *onGPU) ones(v ops.View) {
	elementwise.Map{Name: "ones", Formula: "Identity", Compute: v.Type.Compute()}.Plan(g.Builder, v, ops.Constant(1))
}

func (g *onGPU) linear(out ops.View, args []ops.Arg) {
	_, _ = g.part("logits").Call(matmul.Linear, []ops.View{out}, args...)
}

func (g *onGPU) product(p matmul.Partial) {
	g.err = cmp.Or(g.err, g.part(p.Name).Part("matmul", p.Plan))
}

// chunk takes a power of two, whose tiles of x's gradient come to whole waves at the usual widths.
func (g *onGPU) chunk(tokens, most int64) int64 {
	if tokens > most {
		most = ops.PowerOfTwo(most+1) / 2
	}
	return min(tokens, g.Knob("chunk", min(most, tokens), 1, longest))
}

// vectorWidth returns the elements of the vectors in which both the logits and their gradient can move.
func (r rows) vectorWidth() int64 {
	from, to, last := r.logits, r.gradient.Or(r.logits), r.logits.Rank()-1
	alike := from.Phase == to.Phase && from.Strides[last] == from.Type.Size() && to.Strides[last] == to.Type.Size()
	for axis, size := range from.Shape[:last] {
		alike = alike && (size == 1 || (from.Strides[axis]-to.Strides[axis])%ops.Alignment == 0)
	}
	if alike {
		return ops.Alignment / from.Type.Size()
	}
	return 1
}

// mostShortClasses bounds the rows of kernels/loss/short_rows.cuh.
const mostShortClasses = 512

func (g *onGPU) rows(r rows) {
	b, last, t := g.part("rows"), r.logits.Rank()-1, r.logits.Type
	classes, vector, gradient := r.logits.Shape[last], r.vectorWidth(), r.gradient.Or(r.logits)
	capped := r.softcap.Kind != ops.None
	most, unroll := b.Threads(256), b.Knob("unroll", 8, 1, 16)
	warps, cluster := ops.CeilDiv(ops.CeilDiv(classes, vector), unroll*ops.WarpSize), int64(1)
	if b.GPU.Arch >= 90 {
		// Without a gradient to write, a row need not stay on chip, and a cluster only helps to fill the GPU.
		if r.gradient.Present() || r.target.Count() < 4*b.GPU.SMs {
			cluster = ops.PowerOfTwo(ops.CeilDiv(warps*ops.WarpSize, most))
		}
		cluster = ops.PowerOfTwo(min(b.Knob("cluster", min(cluster, ops.MaxCluster), 1, ops.MaxCluster), b.GPU.Cluster)+1) / 2
	}
	threads := min(ops.CeilDiv(warps, cluster)*ops.WarpSize, most)
	geometry := ops.Grid(r.target.Count()*cluster, 1, threads)
	geometry.Cluster = cluster * ops.Bit(cluster > 1)
	resident := b.Knob("blocks_per_sm", max((768-256*ops.Bit(t == tensor.Float64 || capped || b.GPU.Arch != 90))/most, 1), 1, 16)

	losses, grads := r.losses.Or(r.target), r.grad.Or(r.target)
	loops := ops.NewLoops(-1, r.logits.With(r.logits.Without(last)), gradient.With(gradient.Without(last)), r.target, losses, grads)
	kernel := ops.Kernel{
		Name: fmt.Sprintf("cross_entropy_%sx%d", t.Short(), vector), Header: "loss/rows.cuh", Design: "CrossEntropyRows",
		Config: ops.Config{
			"Element": t, "Target": r.target.Type, "Capped": capped, "Gradient": r.gradient.Present(), "Rank": loops.KernelRank(),
			"Threads": most, "Resident": resident, "Unroll": unroll, "VectorWidth": vector,
		},
	}
	if classes <= mostShortClasses && b.Switch("short_rows", r.target.Count() >= 16*b.GPU.SMs) {
		lanes := min(ops.PowerOfTwo(ops.CeilDiv(classes, unroll)), ops.WarpSize)
		if loops.Inner(0) == t.Size() && r.target.Count() >= 256*b.GPU.SMs {
			lanes = 1 // the logits are transposed, so neighbouring rows coalesce
		}
		kernel.Name, kernel.Header, kernel.Design = "cross_entropy_short_"+t.Short(), "loss/short_rows.cuh", "CrossEntropyShortRows"
		kernel.Config["Lanes"], kernel.Config["VectorWidth"] = lanes, 1
		geometry = ops.Grid(r.target.Count(), most/lanes, most)
	}
	b.Launch(kernel, geometry, new(ops.Params).Address("logits", r.logits).Address("gradient", gradient).Address("targets", r.target).
		Address("losses", losses).Address("grads", grads).Address("count", r.count.Or(r.target)).
		Bool("has_losses", r.losses.Present()).Bool("has_grads", r.grad.Present()).Bool("has_count", r.count.Present()).
		Int("classes", classes).Stride("logits_step", r.logits, last).Stride("gradient_step", gradient, last).
		Int("ignore_index", r.ignoreIndex).Int("cluster", cluster).Number("scale", ops.Constant(r.scale), tensor.Float64).
		Number("smoothing", r.smoothing.OrZero(), tensor.Float64).Number("softcap", r.softcap.OrZero(), tensor.Float64).
		Number("inverse_classes", ops.Constant(1/float64(classes)), tensor.Float64).Walk("rows", loops))
}

func (g *onGPU) total(c call, out, losses ops.View) {
	target, summed := c.target, losses.Or(c.target)
	if target.Count() == 0 {
		target, summed = out.With(tensor.Layout{Type: target.Type}), out
	}
	loops := ops.NewLoops(-1, target, summed)
	kernel := ops.Kernel{
		Name: "loss_total_" + out.Type.Short(), Header: "loss/total.cuh", Design: "LossTotal",
		Config: ops.Config{"Element": out.Type, "Target": target.Type, "Rank": loops.KernelRank()},
	}
	params := new(ops.Params).Address("out", out).Address("targets", target).Address("losses", summed).
		Bool("has_losses", losses.Present()).Bool("mean", c.reduction == "mean").Int("rows", c.target.Count()).
		Int("ignore_index", c.ignoreIndex).Walk("walk", loops)
	parts := int64(1)
	if rows := c.target.Count(); rows > 1<<16 {
		parts = min(rows/(4*ops.MaxThreads), 2*g.GPU.SMs, ops.MaxThreads)
	}
	if parts = g.Knob("total_parts", parts, 1, ops.MaxThreads); parts == 1 {
		g.Launch(kernel, ops.Grid(1, 1, ops.MaxThreads), params)
		return
	}
	kernel.Design = "LossTotalInParts"
	totals := g.scratch(tensor.Float64, parts, 2)
	for last, blocks := range []int64{parts, 1} {
		g.Launch(kernel, ops.Grid(blocks, 1, ops.MaxThreads),
			new(ops.Params).Struct("all", params).Address("totals", totals).Int("parts", parts).Int("last", int64(last)))
	}
}
