// Package run carries out calls: it finds each one's plan, orders its streams and runs the steps.
package run

import (
	"encoding/binary"
	"slices"
	"sync"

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

	memory  ops.Memory
	streams []driver.Stream // on which other operands live
	spare   []ops.View      // backs Out
	key     []byte
	params  [ops.MaxParamBytes]byte
}

var calls = sync.Pool{New: func() any { return new(Call) }}

// NewCall returns a call with no arguments yet. End it with [Call.Release].
func NewCall(op *ops.Op, gpu *device.GPU, stream driver.Stream) *Call {
	c := calls.Get().(*Call)
	c.Request = plan.Request{Op: op, Args: c.Args[:0]}
	c.Device, c.Stream, c.memory, c.streams = gpu, stream, c.memory[:0], c.streams[:0]
	if gpu != nil {
		c.GPU = &gpu.Properties
	}
	return c
}

// Release lets the call's memory be used again.
func (c *Call) Release() { calls.Put(c) }

// AddArg appends an argument. data is where an array's first element or a number's 8 bytes are.
func (c *Call) AddArg(arg *ops.Arg, data ops.Pointer) {
	c.Args = append(c.Args, *arg)
	c.place(&c.Args[len(c.Args)-1].View, data)
}

// AddOut appends an output, after all the arguments.
func (c *Call) AddOut(view *ops.View, data ops.Pointer) {
	c.spare = append(c.spare[:len(c.Out)], *view)
	c.Out = c.spare
	out := &c.Out[len(c.Out)-1]
	c.place(out, data)
	if c.clashes(out) {
		c.Overlaps |= 1 << (len(c.Out) - 1)
	}
}

// AddStream notes the stream on which an operand is produced and freed.
func (c *Call) AddStream(stream driver.Stream) {
	if stream != c.Stream && !slices.Contains(c.streams, stream) {
		c.streams = append(c.streams, stream)
	}
}

func (c *Call) place(v *ops.View, data ops.Pointer) {
	v.Buffer, v.Offset, v.Phase = len(c.memory), 0, int64(uintptr(data)%ops.Alignment)
	c.memory = append(c.memory, data)
}

// clashes reports whether writing out could change an argument before it is read.
func (c *Call) clashes(out *ops.View) bool {
	lo, hi := c.extent(out)
	for i := range c.Args {
		arg := &c.Args[i]
		if arg.Kind != ops.Array {
			continue
		}
		if argLo, argHi := c.extent(&arg.View); argLo < hi && lo < argHi {
			if !c.Op.InPlace || c.memory[arg.Buffer] != c.memory[out.Buffer] || !arg.SameElements(out.Layout) {
				return true
			}
		}
	}
	return false
}

func (c *Call) extent(v *ops.View) (lo, hi int64) {
	address := int64(uintptr(c.memory[v.Buffer]))
	lo, hi = v.Extent()
	return address + lo, address + hi
}

// fingerprint returns bytes that differ between any two calls whose plans might.
func (c *Call) fingerprint() []byte {
	ordinal := -1
	if c.Device != nil {
		ordinal = c.Device.Ordinal
	}
	key := appendText(appendText(c.key[:0], c.Op.Name), c.Variant)
	key = append(key, byte(ordinal), byte(ordinal>>8), bit(c.OnHost), bit(c.RowMajor), byte(c.Overlaps), byte(len(c.Out)))
	for i := range c.Args {
		arg := &c.Args[i]
		key = append(key, byte(arg.Kind))
		if arg.Kind == ops.Array {
			key = appendView(key, &arg.View)
		} else if c.Op.Params[i].Role == ops.Setting {
			key = appendText(binary.LittleEndian.AppendUint64(key, uint64(arg.Int)), arg.Text)
		}
	}
	for i := range c.Out {
		key = appendView(key, &c.Out[i])
	}
	c.key = key
	return key
}

func appendText(key []byte, text string) []byte {
	return append(binary.AppendUvarint(key, uint64(len(text))), text...)
}

func appendView(key []byte, v *ops.View) []byte {
	key = append(key, byte(v.Type), byte(v.Phase), bit(v.Swapped), byte(len(v.Shape)))
	for i, size := range v.Shape {
		key = binary.LittleEndian.AppendUint64(key, uint64(size))
		key = binary.LittleEndian.AppendUint64(key, uint64(v.Strides[i]))
	}
	return key
}

func bit(b bool) byte {
	if b {
		return 1
	}
	return 0
}
