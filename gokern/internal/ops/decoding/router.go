package decoding

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// StepRouter writes rms_norm(x) to normed, multiplies that by a dense router, and does the work of [ChooseExperts], in one launch.
//
// The kernel reads the router and the norm's weight while earlier kernels still run, so none of those may write them.
var StepRouter = declare(&ops.Op{
	Name: "step_router",
	Params: append(choiceParams[:4:4], []ops.Param{
		{Name: "normed", Types: elements, Mutated: true}, {Name: "x", Like: "normed"},
		{Name: "norm", Like: "normed"}, {Name: "eps", Role: ops.Scalar}, {Name: "offset", Role: ops.Scalar},
		{Name: "weight", Like: "normed"}, {Name: "bias", Like: "normed", Optional: true},
	}...),
	Shapes: choiceShapes + "normed[rows,width] x[rows,width] norm[width] weight[count,width] bias[count] ->",
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		r := routerOf(args)
		spec.Flops = 2 * r.x.Count() * r.weight.Shape[0]
		return checkChoice(args, r.weight.Shape[0])
	},
	Serves: func(gpu *driver.Properties, args []ops.Arg, _ ops.Spec) bool { return routerOf(args).fits(gpu) },
	GPU: func(b *ops.Builder, args []ops.Arg, _ []ops.View) error {
		r := routerOf(args)
		if !r.fits(b.GPU) {
			return b.Refuse("needs Hopper, a few tokens of a 16-bit type, aligned rows, and a router that fits a cluster's registers")
		}
		rows, blocks := r.split(b.GPU)
		g := ops.Grid(r.x.Shape[0]*blocks, 1, r.threads())
		g.Cluster = blocks
		params, config := choice(args, r.weight.Shape[0])
		b.Launch(ops.Kernel{
			Name: "step_router_" + r.x.Type.Short(), Header: "decoding/router.cuh", Design: "StepRouter",
			Config: config.With(ops.Config{
				"Element": r.x.Type, "K": width(r.x), "Rows": rows, "Blocks": blocks, "Biased": r.bias.Present(), "MostThreads": mostThreads(rows),
			}),
		}, g, addresses(params, []ops.Arg{r.normed, r.x, r.norm, r.weight, r.bias}, "normed", "x", "norm", "weight", "bias").
			Stride("pitch", r.weight.View, 0).Number("eps", r.eps, tensor.Float64).Number("offset", r.offset, tensor.Float64))
		return nil
	},
	Samples: func(add func(...ops.Arg)) {
		sample := func(count, k int64, bias ops.Arg) {
			x := samples.Array(tensor.BFloat16, 1, k)
			add(append(sampleChoice(1, 4, 1), x, x, samples.Array(tensor.BFloat16, k), ops.Constant(1e-6), ops.Constant(0),
				samples.Array(tensor.BFloat16, count, k), bias)...)
		}
		sample(128, 4096, samples.None)
		sample(32, 2880, samples.Array(tensor.BFloat16, 32))
	},
})

// router is a call of StepRouter.
type router struct{ normed, x, norm, eps, offset, weight, bias ops.Arg }

func routerOf(args []ops.Arg) router {
	return router{args[4], args[5], args[6], args[7], args[8], args[9], args[10]}
}

// perThread is how many columns a thread has.
const perThread = 8

func (r router) threads() int64 { return ops.RoundUp(width(r.x)/perThread, 32) }

// mostThreads returns how many threads an SM has registers for, if each holds so many rows.
func mostThreads(rows int64) int64 {
	const registers, spare = 65536, 32
	return min(registers/(rows*perThread/2+spare)/128*128, 1024)
}

// split returns how many experts a block has, and how many blocks a cluster. Both are powers of two.
func (r router) split(gpu *driver.Properties) (rows, blocks int64) {
	count := ops.PowerOfTwo(r.weight.Shape[0])
	blocks = min(count, ops.MaxCluster, ops.PowerOfTwo(gpu.Cluster+1)/2)
	return count / blocks, blocks
}

func (r router) fits(gpu *driver.Properties) bool {
	if gpu.Arch != 90 || gpu.Cluster < 2 || r.x.Type.Size() != 2 || width(r.x)%perThread != 0 || (r.bias.Present() && r.bias.Strides[0] != 2) {
		return false
	}
	for _, v := range []ops.Arg{r.normed, r.x, r.norm, r.weight} {
		if !ops.InVectors(v.View, perThread) {
			return false
		}
	}
	// Each token's cluster reads the whole router, so beyond two waves one product for all tokens is the faster.
	rows, blocks := r.split(gpu)
	return blocks > 1 && rows <= 32 && r.threads() <= mostThreads(rows) && r.x.Shape[0]*blocks <= 2*gpu.SMs
}
