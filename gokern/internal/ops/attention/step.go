package attention

import (
	"fmt"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// Step is [Paged] attention for one new token of each sequence, in one launch with all that comes between the projection and
// it. Each head of q and k is normalised, if there are norms, and rotated by the tables' row kv_lengths - 1. k and v are then
// written to that position. A sequence of length 0 gives zeros and writes nothing.
//
// The kernel reads all but q, k and v while earlier kernels still run, so none of those may write the rest.
var Step = ops.Register(&ops.Op{
	Name: "step_attention", Family: "attention", Internal: true,
	Params: []ops.Param{
		{Name: "q", Types: tensor.Floats}, {Name: "k", Like: "q"}, {Name: "v", Like: "q"},
		{Name: "k_cache", Like: "q", Mutated: true, UnchangedIfEmpty: []string{"q"}}, {Name: "v_cache", Like: "q", Mutated: true, UnchangedIfEmpty: []string{"q"}},
		{Name: "page_table", Types: indexTypes}, {Name: "kv_lengths", Types: indexTypes},
		{Name: "cos", Types: tensor.Types{tensor.Float32}}, {Name: "sin", Like: "cos"},
		{Name: "q_norm", Like: "q", Optional: true}, {Name: "k_norm", Like: "q", Optional: true},
		{Name: "eps", Role: ops.Scalar}, {Name: "offset", Role: ops.Scalar},
		{Name: "window", Role: ops.Size, Optional: true}, {Name: "scale", Role: ops.Scalar}, {Name: "softcap", Role: ops.Scalar, Optional: true},
		{Name: "sinks", Like: "q", Wider: true, Optional: true},
	},
	Results: []ops.Result{{Name: "out", Like: "q"}},
	Shapes: "q[batch,heads%kv_heads,dim] k[batch,kv_heads,dim] v[batch,kv_heads,dim] k_cache[pages,page_size,kv_heads,dim] " +
		"v_cache[pages,page_size,kv_heads,dim] page_table[batch,most_pages] kv_lengths[batch] cos[positions,pairs] sin[positions,pairs] " +
		"q_norm[dim] k_norm[dim] sinks[heads] -> [batch,heads,dim]",
	Refine: func(args []ops.Arg, spec *ops.Spec) error {
		s := stepOf(args)
		if s.qNorm.Present() != s.kNorm.Present() || 2*s.cos.Shape[1] > s.q.Shape[dimAxis] {
			return fault.New(fault.Value, "q_norm and k_norm go together, and cos has at most half of q's columns")
		}
		return s.refineRagged(spec)
	},
	GPU:    func(b *ops.Builder, args []ops.Arg, out []ops.View) error { return stepOf(args).planGPU(b, out[0]) },
	Serves: servesStep,
	Samples: func(add func(...ops.Arg)) {
		q, kv, cache := samples.Array(tensor.BFloat16, 1, 32, 128), samples.Array(tensor.BFloat16, 1, 8, 128), samples.Array(tensor.BFloat16, 64, 16, 8, 128)
		table, norm := samples.Array(tensor.Float32, 1024, 64), samples.Array(tensor.BFloat16, 128)
		add(q, kv, kv, cache, cache, samples.Array(tensor.Int32, 1, 64), samples.Array(tensor.Int32, 1), table, table, norm, norm,
			ops.Constant(1e-6), ops.Constant(0), samples.None, ops.Constant(0.1), samples.None, samples.None)
	},
})

// step is a call of Step.
type step struct {
	call
	newK, newV, cos, sin, qNorm, kNorm ops.View
	eps, offset                        ops.Arg
}

func stepOf(args []ops.Arg) step {
	paged := []ops.Arg{args[0], args[3], args[4], args[5], args[6], {}, {Kind: ops.Int, Int: 1}, args[13], args[14], args[15], args[16], {}}
	return step{
		pagedCall(paged), asDense(args[1].View).View, asDense(args[2].View).View,
		args[7].View, args[8].View, args[9].View, args[10].View, args[11], args[12],
	}
}

// mostKeysInBlock bounds what one block of a Step goes through. Beyond it, stream-K's balance is worth two more launches.
const mostKeysInBlock = 2048

func servesStep(gpu *driver.Properties, args []ops.Arg, spec ops.Spec) bool {
	s := stepOf(args)
	j := s.jobInto(ops.View{Layout: spec.Results[0]})
	return s.refusal(gpu, j) == "" && j.visibleKeys() <= mostKeysInBlock*j.stepSplits(gpu)
}

func (s step) jobInto(out ops.View) job { return s.job([]ops.View{asDense(out).View}) }

func (s step) refusal(gpu *driver.Properties, j job) string {
	for _, v := range []ops.View{j.out, j.q, s.newK, s.newV, s.cos, s.sin, s.qNorm, s.kNorm} {
		if v.Present() && !ops.InVectors(v, ops.Alignment/v.Type.Size()) {
			return "needs rows that are contiguous and aligned to 16 bytes"
		}
	}
	switch {
	case gpu.Arch != 90:
		return fmt.Sprintf("needs Hopper (sm_90), but this GPU is sm_%d", gpu.Arch)
	case j.dim()%16 != 0 || j.dim() > mostColumns || s.cos.Count() == 0 || s.cos.Shape[1]%8 != 0 || j.group() > 16 || !j.countsIn32Bits():
		return "needs a multiple of 16, up to 256, as the head size and as its rotated part, and at most 16 heads for a KV head"
	}
	return j.refusal(gpu, decode)
}

// stepSplits returns over how many blocks of a cluster a sequence's keys are split.
func (j job) stepSplits(gpu *driver.Properties) int64 {
	return max(min(gpu.SMs/(j.sequences*j.kvHeads()), ops.CeilDiv(j.visibleKeys(), 64), gpu.Cluster, ops.MaxCluster), 1)
}

func (s step) planGPU(b *ops.Builder, out ops.View) error {
	j := s.jobInto(out)
	if why := s.refusal(b.GPU, j); why != "" {
		return b.Refuse("%s", why)
	}
	splits := b.Knob("kv_splits", j.stepSplits(b.GPU), 1, min(b.GPU.Cluster, ops.MaxCluster))
	t := warpTiling{warpsM: 1, warpsN: b.Knob("warps_n", 4>>ops.Bit(j.dim() > 128), 1, 8), keysPerWarp: b.Knob("keys_per_warp", 16, 16, 128), stages: 2 + ops.Bit(splits > 1)}
	if err := j.settleStages(b, &t); err != nil {
		return err
	}
	g := ops.Grid(j.sequences*j.kvHeads()*splits, 1, 32*t.warpsN)
	if g.Shared = j.warpSharedBytes(t); splits > 1 {
		g.Shared, g.Cluster = max(g.Shared, j.clusterMergeBytes(t)), splits
	}
	config := j.warpConfig(b, t, ops.CeilDiv(j.visibleKeys(), splits), splits == 1).With(ops.Config{"Group": j.group(), "Normed": s.qNorm.Present(), "Pairs": s.cos.Shape[1]})
	b.Launch(j.kernel("step", "step", "AttentionStep", config), g,
		new(ops.Params).Struct("job", j.params()).Struct("k", headsOf(s.newK, true)).Struct("v", headsOf(s.newV, true)).
			Matrix("cos", s.cos).Matrix("sin", s.sin).Int("positions", s.cos.Shape[0]).Address("q_norm", j.orOut(s.qNorm)).Address("k_norm", j.orOut(s.kNorm)).
			Number("eps", s.eps, tensor.Float64).Number("offset", s.offset, tensor.Float64).Divisor("splits", splits))
	return nil
}
