package sorting

import (
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// TopK gives the first k of a stable sort.
var TopK = ops.Register(&ops.Op{
	Name: "topk", Family: "sorting",
	Params:  []ops.Param{{Name: "x"}, {Name: "k", Role: ops.Size}, {Name: "dim", Role: ops.Axis}, {Name: "largest", Role: ops.Flag}},
	Results: []ops.Result{{Name: "values", Like: "x"}, {Name: "indices", Type: tensor.Int64}},
	Shapes:  "x[*shape] -> [*shape/dim:k] [*shape/dim:k]",
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		x, k := args[0].WithAnAxis(), args[1].Int
		axis, err := args[2].Axis("dim", x.Rank())
		if least := ops.Bit(args[0].Rank() == 0); k < least || k > x.Shape[axis] {
			return fault.New(fault.Value, "k is %d, but must be from %d to %d, the length of axis %d of x", k, least, x.Shape[axis], axis)
		}
		if rank := args[0].Rank(); rank > 0 {
			follows := ops.Broadcasting(rank, rank)
			follows[axis] = ops.Uncut
			spec.Split = &ops.Split{Follows: [][]int{follows, nil, nil, nil}, Keeps: []int{axis}}
		}
		return err
	},
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error { return topKJob(args, out).planTopK(b) },
	CPU: func(args []ops.Arg, out []ops.View) ops.Task { return topKJob(args, out).onCPU },
	Samples: func(add func(...ops.Arg)) {
		last := samples.Setting(-1)
		add(samples.Array(tensor.BFloat16, 64, 128256), samples.Setting(50), last, samples.Setting(1))
		add(samples.Array(tensor.Float32, 64, 128256), samples.Setting(2048), last, samples.Setting(1))
		add(samples.Array(tensor.Float32, 1<<26), samples.Setting(1<<20), last, samples.Setting(0))
	},
})

func topKJob(args []ops.Arg, out []ops.View) job {
	return newJob([]ops.Arg{args[0], args[2], args[3]}, out)
}

// planTopK sorts rows that are short, or of which much is kept, and selects from any other.
func (j job) planTopK(b *ops.Builder) error {
	k := j.kept()
	capacity := max(ops.PowerOfTwo(k+k/3), leastCapacity) // a bound lets some more than k through
	if j.isShort(b) || k == j.width() || (capacity > leastCapacity && j.fitsBlock(b.GPU)) {
		return j.planGPU(b)
	}
	s, err := newSelection(b, j.x, j.axis, 1)
	if err != nil {
		return err
	}
	// Ranking by counting takes the square of the list's length, which the cluster's blocks share.
	ranked := capacity <= leastCapacity*s.cluster && capacity*s.entryBytes() <= 8<<10
	if capacity > leastCapacity && capacity <= mostInSlice*largestCluster(b.GPU) && s.entryBytes() == 8 && b.Switch("merge", true) {
		return j.planMerged(b, capacity)
	}
	if ranked {
		return j.launchSelection(b, s, capacity, true)
	}
	chosen := j
	chosen.values, chosen.indices = j.denseRows(b, j.x.Type), j.denseRows(b, tensor.Int64)
	if err := chosen.launchSelection(b, s, leastCapacity, false); err != nil {
		return err
	}
	sorted := j
	sorted.x, sorted.indices = chosen.values, j.denseRows(b, tensor.Int64)
	if err := b.Part("sort", sorted.planGPU); err != nil {
		return err
	}
	const threads = 256
	starts := j.first(chosen.indices).WithAxis(j.axis)
	walk := ops.NewLoops(-1, j.indices, sorted.indices, starts.With(starts.BroadcastTo(j.indices.Shape)))
	b.Launch(ops.Kernel{
		Name: "topk_indices", Header: "sorting/topk.cuh", Design: "TopKIndices",
		Config: ops.Config{"Threads": threads, "Rank": walk.KernelRank(), "Index": ops.Index(walk.Iterations())},
	}, ops.Grid(walk.Iterations(), threads, threads),
		new(ops.Params).Address("indices", j.indices).Address("order", sorted.indices).Address("chosen", chosen.indices).Walk("walk", walk))
	return nil
}

// mostInSlice is as many entries as leave room for three blocks on an SM.
const mostInSlice = 512

// planMerged plans kernels/sorting/topk_merged.cuh, for a cluster that holds so many candidates.
func (j job) planMerged(b *ops.Builder, capacity int64) error {
	s, err := newSelection(b, j.x, j.axis, capacity/mostInSlice)
	if err != nil {
		return err
	}
	if s.slice = mostInSlice; s.cluster*s.slice < j.kept() {
		return b.Refuse("needs a block of the cluster for each %d of k, unless merge is off", mostInSlice)
	}
	return j.launchSelection(b, s, leastCapacity, false)
}

func (j job) launchSelection(b *ops.Builder, s selection, capacity int64, ranked bool) error {
	p := new(ops.Params).Address("values", j.values).Address("indices", j.indices).Address("x", j.x).
		Int("values_step", j.step(j.values)).Int("indices_step", j.step(j.indices)).Int("k", j.kept())
	k := ops.Kernel{Name: "topk", Header: "sorting/topk.cuh", Design: "TopK", Config: ops.Config{"Largest": j.descending, "Ranked": ranked}}
	if s.slice > 0 {
		k.Name, k.Header, k.Design, k.Config["Slice"] = "topk_merged", "sorting/topk_merged.cuh", "TopKMerged", s.slice
	}
	return s.launch(b, k, capacity, p, ops.NewLoops(-1, j.first(j.values), j.first(j.indices), j.first(j.x)))
}
