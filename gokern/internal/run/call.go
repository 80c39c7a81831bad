// Package run carries out calls: it finds each one's plan, orders its streams and runs the steps.
package run

import (
	"slices"
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/device"
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/plan"
)

// Call is one call of an operation. It borrows the slices and strings that it is given, and allocates
// nothing once its plan is cached.
type Call struct {
	plan.Request
	Device *device.GPU   // nil for the CPU
	Stream driver.Stream // on which GPU arrays are computed
	Fixed  bool          // its caller compiles ahead for itself

	memory  ops.Memory
	scope   cpu.Scope
	streams []driver.Stream // on which other operands live
	outs    []ops.View      // backs Out
	key     []uint64
}

var calls = sync.Pool{New: func() any { return new(Call) }}

// NewCall returns a call with no arguments yet. End it with [Call.Release].
func NewCall(op *ops.Op, gpu *device.GPU, stream driver.Stream) *Call {
	c := calls.Get().(*Call)
	c.Request = plan.Request{Op: op, Args: c.Args[:0]}
	c.Device, c.Stream, c.Fixed, c.streams = gpu, stream, false, c.streams[:0]
	c.memory = ops.Memory{Buffers: c.memory.Buffers[:0], Scope: &c.scope}
	if gpu != nil {
		c.GPU = &gpu.Properties
	}
	return c
}

// Release lets the call's memory be used again.
func (c *Call) Release() { calls.Put(c) }

// Within makes the call's work on the host heed a scope of the caller's, who ends it.
func (c *Call) Within(scope *cpu.Scope) { c.memory.Scope = scope }

// AddArg appends an argument. data is where an array's first element or a number's 8 bytes are.
func (c *Call) AddArg(arg *ops.Arg, data ops.Pointer) {
	c.Args = slices.Grow(c.Args, 1)[:len(c.Args)+1]
	added := &c.Args[len(c.Args)-1]
	added.Kind, added.Int, added.Text = arg.Kind, arg.Int, arg.Text
	c.place(&added.View, &arg.View, data)
}

// AddOut appends an output, after all the arguments.
func (c *Call) AddOut(view *ops.View, data ops.Pointer) {
	if len(c.Out) == len(c.outs) {
		c.outs = append(c.outs, ops.View{})
	}
	c.Out = c.outs[:len(c.Out)+1]
	out := &c.Out[len(c.Out)-1]
	c.place(out, view, data)
	if c.clashes(out) {
		c.Overlaps |= 1 << (out.Buffer & (ops.MaxBuffers - 1))
	}
}

// AddStream notes the stream on which an operand is produced and freed.
func (c *Call) AddStream(stream driver.Stream) {
	if stream != c.Stream && !slices.Contains(c.streams, stream) {
		c.streams = append(c.streams, stream)
	}
}

// place copies field by field. The caller has just written them so, and a wide copy would stall on that.
func (c *Call) place(v, given *ops.View, data ops.Pointer) {
	v.Type, v.Shape, v.Strides, v.Swapped = given.Type, given.Shape, given.Strides, given.Swapped
	v.Buffer, v.Offset, v.Phase = len(c.memory.Buffers), 0, int64(uintptr(data)%ops.Alignment)
	c.memory.Buffers = append(c.memory.Buffers, data)
}

// fingerprint returns text that differs between any two calls whose plans might. It lasts until the next.
func (c *Call) fingerprint() string {
	var gpu int64
	if c.Device != nil {
		gpu = c.GPU.SMs<<16 | c.GPU.Cluster<<12 | int64(1+c.Device.Ordinal)
	}
	key := append(c.key[:0], uint64(uintptr(unsafe.Pointer(c.Op))),
		uint64(gpu)<<32|uint64(len(c.Out))<<8|bit(c.OnHost)<<1|bit(c.RowMajor), c.Overlaps)
	key = appendText(key, c.Variant)
	for i := range c.Args {
		arg := &c.Args[i]
		key = appendView(key, arg.Kind, &arg.View)
		if c.Op.Params[i].Role.IsSetting() {
			key = appendText(append(key, uint64(arg.Int)), arg.Text)
		}
	}
	for i := range c.Out {
		key = appendView(key, ops.Array, &c.Out[i])
	}
	c.key = key
	return unsafe.String((*byte)(unsafe.Pointer(&key[0])), 8*len(key))
}

func appendText(key []uint64, text string) []uint64 {
	key = append(key, uint64(len(text)))
	for i := range len(text) {
		if i%8 == 0 {
			key = append(key, 0)
		}
		key[len(key)-1] = key[len(key)-1]<<8 | uint64(text[i])
	}
	return key
}

func appendView(key []uint64, kind ops.Kind, v *ops.View) []uint64 {
	if kind != ops.Array {
		return append(key, uint64(kind))
	}
	key = append(key, uint64(len(v.Shape))<<32|uint64(v.Phase)<<24|bit(v.Swapped)<<16|uint64(v.Type)<<8|uint64(kind))
	for i, size := range v.Shape {
		key = append(key, uint64(size), uint64(v.Strides[i]))
	}
	return key
}

func bit(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}
