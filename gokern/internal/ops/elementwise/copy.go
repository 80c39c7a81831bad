package elementwise

import (
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// Copy calls [Astype], which converts an array to another's type and layout.
func Copy(b *ops.Builder, to, from ops.View) {
	_, _ = b.Call(Astype, []ops.View{to}, from.AsArg(), ops.Arg{Kind: ops.Text, Text: to.Type.String()})
}

// Zero adds a launch that clears an array of any type.
func Zero(b *ops.Builder, v ops.View) {
	v.Layout = v.Storage()
	Map{Name: "zero", Formula: "Identity", Compute: v.Type.Compute()}.Plan(b, v, ops.Constant(0))
}

// ZeroOnCPU returns the same work for the host.
func ZeroOnCPU(v ops.View) ops.Task {
	v.Layout = v.Storage()
	return func(m ops.Memory) error {
		return cpu.Convert(m.Array(v), cpu.Array{Data: unsafe.Pointer(new(uint64)), Layout: tensor.Layout{Type: v.Type}})
	}
}

// Widen adds a launch that sets the parts of a complex array to a real one times a number, and to zero.
func Widen(b *ops.Builder, re, im, from ops.View, scale float64) {
	Map{Name: "widen", Formula: "Widen", Compute: re.Type}.planPair(b, []ops.Arg{from.AsArg(), ops.Constant(scale)}, re, im)
}
