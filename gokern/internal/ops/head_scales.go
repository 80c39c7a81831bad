package ops

import (
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/tensor"
)

// This file is the Go side of kernels/common/head_scales.cuh.

// HeadScaleParams are an FP8 cache's k_scale and v_scale, and HeadScaleShapes their patterns. None means 1.
var HeadScaleParams = []Param{
	{Name: "k_scale", Role: Operand, Types: tensor.Types{tensor.Float32}, Optional: true, Default: "None"},
	{Name: "v_scale", Role: Operand, Types: tensor.Types{tensor.Float32}, Optional: true, Default: "None"},
}

// HeadScaleShapes is described with [HeadScaleParams].
const HeadScaleShapes = "k_scale~[kv_heads] v_scale~[kv_heads]"

// CheckHeadScales refuses scales for a cache that would ignore them.
func CheckHeadScales(cache tensor.DType, scales [2]Arg) error {
	for i, scale := range scales {
		if scale.Kind != None && !cache.IsFloat8() {
			return fault.New(fault.Value, "%s is given, but the caches are %v, and only FP8 ones have scales", HeadScaleParams[i].Name, cache)
		}
	}
	return nil
}

func headStep(scales Arg) int64 {
	if scales.Count() == 1 {
		return 0
	}
	return scales.Strides[0]
}

// HeadScales appends a HeadScales for each of [HeadScaleParams].
func (p *Params) HeadScales(scales [2]Arg) *Params {
	for i, scale := range scales {
		members := new(Params)
		if scale.Kind == None {
			scale = Constant(1)
		}
		if scale.Kind == Array {
			members.Address("data", scale.View).Int("step", headStep(scale)/scale.Type.Size()).Bool("is_array", true).Int("number", 0)
		} else {
			members.Int("data", 0).Int("step", 0).Bool("is_array", false).Number("number", scale, tensor.Float64)
		}
		p.Struct(HeadScaleParams[i].Name, members)
	}
	return p
}

// HeadScale returns one KV head's.
func (m Memory) HeadScale(scales Arg, head int64) float32 {
	switch scales.Kind {
	case None:
		return 1
	case Array:
		return *(*float32)(m.Address(scales.Moved(head * headStep(scales))))
	}
	return float32(m.Float(scales))
}
