package ops

import (
	"fmt"

	"gokern/gokern/internal/tensor"
)

// InLines returns a view that is [InLines]: itself, or else a copy in scratch, by a launch that bears the name.
func (b *Builder) InLines(name string, v View) View {
	if InLines(v) {
		return v
	}
	from, inner, size := v.With(v.Clone()), v.Rank()-1, v.Type.Size()
	for axis := range inner - 1 {
		if from.Strides[axis] == 0 {
			from.Shape[axis] = 1
		}
	}
	// Whole lines of 128 bytes are quicker to load, unless they would be mostly padding.
	run, padded := Alignment/size, from.Clone()
	padded.Shape[inner] = RoundUp(v.Shape[inner], max(min(PowerOfTwo(v.Shape[inner])/8, 128/size), run))
	to := b.Scratch(tensor.Dense(v.Type, padded.Shape, nil))
	to.Shape = from.Shape

	loops := NewLoops(inner, to, from)
	loops.Walk, loops.Run = loops.WithInnermost(loops.Kept), run
	b.Launch(Kernel{
		Name: fmt.Sprintf("%s_pack_%s", name, v.Type.Short()), Header: "pack.cuh", Design: "Pack",
		Args: []any{v.Type, loops.KernelRank(), Index(loops.Runs())},
	}, Line(loops.Runs(), 256, 256), new(Params).Address(to, from).Walk(loops))
	return to.With(to.BroadcastTo(v.Shape))
}
