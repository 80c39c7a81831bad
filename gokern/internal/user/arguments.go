package user

import (
	"encoding/binary"
	"fmt"
	"math"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/sim"
	"gokern/gokern/internal/tensor"
)

// Value is an argument of a launch. Text holds the bytes of a struct, or of an integer beyond int64.
type Value struct {
	ops.Arg
	Data     unsafe.Pointer // an array's first element, or a number's 8 bytes
	Stream   driver.Stream  // of an array
	ReadOnly bool
}

func (v *Value) String() string {
	switch v.Kind {
	case ops.Array:
		return "an array of " + v.Type.String()
	case ops.Int:
		return "an int"
	case ops.Float:
		return "a float"
	case ops.Text:
		if len(v.Text) == 8 {
			return "8 raw bytes or an int of 2**63 or more"
		}
		if len(v.Text) == sim.TensorMapBytes {
			return "a tensor map or 128 raw bytes"
		}
		return fmt.Sprint(len(v.Text), " raw bytes")
	}
	return "None"
}

// pack checks a value against the parameter and writes it as the kernel expects it. The error's text follows
// the argument's number.
func (p *Param) pack(to []byte, v *Value) error {
	switch {
	case p.Pointer && v.Kind == ops.None:
		binary.LittleEndian.PutUint64(to, 0)
	case p.Pointer && v.Kind == ops.Array && p.holds(v.Type):
		binary.LittleEndian.PutUint64(to, uint64(uintptr(v.Data)))
		return p.checkMemory(v)
	case p.isNumber() && (v.Kind == ops.Int || (v.Kind == ops.Float && p.Type.IsFloat())):
		return p.packNumber(to[:p.Size], v)
	case !p.Pointer && v.Kind == ops.Text && int64(len(v.Text)) == p.Size && (!p.isNumber() || p.Type == tensor.Uint64):
		copy(to, v.Text)
	default:
		return fault.New(fault.Type, "is %v, but the kernel takes %v", v.String(), *p)
	}
	return nil
}

func (p *Param) checkMemory(v *Value) error {
	step := v.Type.Size()
	for axis := v.Rank() - 1; axis >= 0; axis-- {
		if v.Shape[axis] > 1 && v.Strides[axis] != step && v.Count() > 0 {
			return fault.New(fault.Value, "is not contiguous (shape %v, byte strides %v), but a kernel sees only "+
				"its address; pass a contiguous copy", v.Shape.String(), tensor.Shape(v.Strides).String())
		}
		step *= v.Shape[axis]
	}
	switch {
	case v.Swapped:
		return fault.New(fault.Value, "has its bytes in the other order, but a kernel reads them as they lie")
	case v.ReadOnly && !p.Const:
		return fault.New(fault.Value, "is read-only, but the kernel takes %v, which is not const", *p)
	case p.Align > 1 && int64(uintptr(v.Data))%p.Align != 0:
		return fault.New(fault.Value, "is not aligned to the %d bytes that %v needs", p.Align, *p)
	}
	return nil
}

func (p *Param) packNumber(to []byte, v *Value) error {
	bits := *(*uint64)(v.Data)
	switch p.Type {
	case tensor.Float32, tensor.Float64:
		bits = ops.ConvertNumber(bits, v.Type, p.Type)
	case tensor.Float16, tensor.BFloat16:
		half := new(uint16)
		out := cpu.Array{Data: unsafe.Pointer(half), Layout: tensor.Layout{Type: p.Type}}
		if err := cpu.Convert(out, cpu.Array{Data: v.Data, Layout: tensor.Layout{Type: v.Type}}); err != nil {
			return err
		}
		bits = uint64(*half)
	default:
		if least, most := p.limits(); int64(bits) < least || int64(bits) > most {
			return fault.New(fault.Value, "is %d, which does not fit the kernel's %v", int64(bits), *p)
		}
	}
	for i := range to {
		to[i] = byte(bits >> (8 * i))
	}
	return nil
}

func (p *Param) limits() (least, most int64) {
	most = math.MaxInt64 >> (64 - 8*p.Size)
	switch p.Type {
	case tensor.Bool:
		return 0, 1
	case tensor.Uint8, tensor.Uint16, tensor.Uint32:
		return 0, 2*most + 1
	case tensor.Uint64:
		return 0, most
	}
	return -most - 1, most
}
