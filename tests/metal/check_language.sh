#!/bin/sh
# check_language.sh CLANG deltafold.metal
# Checks the source for what a C++ compiler lets through and Metal does not, address spaces above
# all. Then plants a mistake of each kind, to show that it would be found.
set -eu
clang=$1
source=$2
here=$(dirname "$0")
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

parse() {
    "$clang" -x clcpp -cl-std=clc++ -cl-no-stdinc -nostdinc -target spir64 -I "$here/checked" \
        -Wall -Wno-unknown-pragmas -Wno-unknown-attributes -fno-color-diagnostics "$@"
}

check() {
    parse -fsyntax-only -Xclang -ast-dump "$1" >"$work/tree" &&
        awk -f "$here/language_rules.awk" "$work/tree"
}

check "$source"

parse -E -P "$source" >"$work/expanded"
kernels=$(grep -o '__kernel void' "$work/expanded" | wc -l)
limited=$(grep -o 'max_total_threads_per_threadgroup([0-9]*)\]\] __kernel void' "$work/expanded" | wc -l)
if [ "$kernels" -eq 0 ] || [ "$kernels" -ne "$limited" ]; then
    echo "Only $limited of $kernels kernels declare their largest threadgroup."
    exit 1
fi

for pragma in 'math_mode(safe)' 'contract(off)'; do
    sed '/^#include/q' "$source" | grep -qxF "#pragma METAL fp $pragma" ||
        { echo "The source does not start with fp $pragma." && exit 1; }
done

while IFS='|' read -r message mistake; do
    printf '#include <metal_stdlib>\nvoid other() {}\n%s\n' "$mistake" >"$work/planted.metal"
    if check "$work/planted.metal" >"$work/log" 2>&1 || ! grep -q "$message" "$work/log"; then
        echo "Not reported as '$message': $mistake"
        exit 1
    fi
done <<'MISTAKES'
pointer or reference|int f(int *x) { return *x; }
pointer or reference|int f(thread int *x) { int &y = *x; return y; }
pointer or reference|struct S { float *field; };
pointer or reference|float f(device char *x) { return *reinterpret_cast<float *>(x); }
pointer or reference|template <class T> T f(T *x) { return *x; }
member function|struct S { int x; int f() const { return x; } };
cannot initialize|void f(device float *x) { threadgroup float *y = x; }
not automatic|constexpr int size = 3;
lambda|int f(int x) { return [=] { return x; }(); }
base class|struct A {}; struct B : A {};
type that Metal lacks|float f(float x) { return x * 0.1; }
error|int f(int thread) { return thread; }
MISTAKES
echo "$kernels kernels follow the rules."
