package ops

import (
	"slices"
	"strconv"
	"strings"

	"gokern/gokern/internal/fault"
)

// Kind says what an argument is. The numbers are shared with pybind/call.h.
type Kind uint8

// The kinds of argument.
const (
	None Kind = iota
	Array
	Int
	Float
	Text
)

// Arg is an argument as a planner sees it. A number is a 0-d Int64 or Float64 View, whose value is read
// only when the plan runs.
type Arg struct {
	Kind Kind
	View
	Int  int64  // of a setting, or the bits of a Constant
	Text string // of a setting
}

// IsNumber reports whether the argument is a number, as opposed to an array of one element.
func (a Arg) IsNumber() bool { return a.Kind == Int || a.Kind == Float }

// OrZero returns an optional number, or zero if it is None.
func (a Arg) OrZero() Arg {
	if a.Kind == None {
		return Constant(0)
	}
	return a
}

// Spelled returns a setting as Python would show it.
func (a Arg) Spelled() string {
	switch a.Kind {
	case Int:
		return strconv.FormatInt(a.Int, 10)
	case Text:
		return strconv.Quote(a.Text)
	}
	return "None"
}

// Axis returns a setting as an axis of an array of the given rank, counting negative ones from the end.
// As in torch, a 0-d array has the axes 0 and -1.
func (a Arg) Axis(name string, rank int) (int, error) {
	if a.Kind != Int {
		return 0, fault.New(fault.Type, "%s must be an integer", name)
	}
	axes := int64(max(rank, 1))
	if a.Int < -axes || a.Int >= axes {
		return 0, fault.New(fault.Value, "%s is %d, but an array of %d dimensions needs one from %d to %d",
			name, a.Int, rank, -axes, axes-1)
	}
	return int((a.Int + axes) % axes), nil
}

// Axes returns, by axis of an array of the given rank, whether a setting of the role [Axes] names it. As in torch, naming
// none means all.
func (a Arg) Axes(name string, rank int) ([]bool, error) {
	if a.Kind == None || (a.Kind == Text && a.Text == "") {
		return slices.Repeat([]bool{true}, rank), nil
	}
	named := make([]bool, max(rank, 1))
	if a.Kind == Int {
		axis, err := a.Axis(name, rank)
		named[axis] = true
		return named[:rank], err
	}
	for word := range strings.SplitSeq(a.Text, ",") {
		number, err := strconv.ParseInt(word, 10, 64)
		if err != nil {
			return nil, fault.New(fault.Value, "%s has %s, but must hold integers that fit int64", name, word)
		}
		axis, err := Arg{Kind: Int, Int: number}.Axis(name, rank)
		if err != nil {
			return nil, err
		}
		if named[axis] {
			return nil, fault.New(fault.Value, "%s is (%s), but must name axis %d only once",
				name, strings.ReplaceAll(a.Text, ",", ", "), axis)
		}
		named[axis] = true
	}
	return named[:rank], nil
}
