# Reads clang's syntax tree and prints each node that C++ for OpenCL accepts but Metal does not.
function report(rule) { print rule ": " node; broken = 1 }

{
    match($0, /^[-|` ]*/)
    depth = RLENGTH
    node = substr($0, depth + 1)
    split(node, words, " ")
    kind = words[1]
    split(node, quoted, "'")
    type = quoted[2]
    gsub(/\[[^]]*\]/, "", type) # an array's size may hold a product
}

# What the compiler wrote itself, such as copy constructors.
skip_depth && depth > skip_depth { next }
{ skip_depth = 0 }
kind ~ /Decl$/ && / implicit / { skip_depth = depth; next }

depth <= function_depth { function_depth = 0 }
kind ~ /^(Function|CXXMethod|CXXConstructor)Decl$/ {
    functions++
    if (!function_depth) function_depth = depth
    if (kind != "FunctionDecl" && node !~ /' static/ && type !~ /\)( const)? __private$/)
        report("a member function without an address space")
    sub(/\(.*/, "", type) # leaves the result's type
}

kind ~ /(Decl|ReinterpretCastExpr|StaticCastExpr|CStyleCastExpr)$/ && match(type, /[*&]/) {
    if (substr(type, 1, RSTART) !~ /__(global|local|private)/)
        report("a pointer or reference without an address space")
}

kind == "VarDecl" && (!function_depth || node ~ /' static/) { report("a variable that is not automatic") }
kind ~ /^(LambdaExpr|GotoStmt|public|protected|private)$/ { report("a lambda, goto or base class") }
type ~ /(^| )(double|long long)($| )/ { report("a type that Metal lacks") }

END {
    if (!functions) report("no function was read")
    exit broken
}
